"""Folders import one way."""

import ast

import pytest
from support import ROOT

from lrpilot.tasks.user_code import TRAINER_MODULES

# Each may import only those on earlier lines.
LAYERS = """
errors launch intervals terminal plotting fast pretrained
fields files loggers
flags data
control
optim
watch checkpoint rl
scheduler
pilot
integrations tasks
trainees
envs wrappers
run
commands fitting
cli
"""
RANKS = {name: i for i, line in enumerate(LAYERS.strip().split("\n")) for name in line.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


PARTS = {
    path.relative_to(ROOT).parts[1].removesuffix(".py") for path in ROOT.glob("lrpilot/**/*.py")
}


@pytest.mark.parametrize("part", sorted(PARTS - {"__init__", "__main__"}))
def test_a_part_imports_only_what_lies_below_it(part):
    for path in [*ROOT.glob(f"lrpilot/{part}.py"), *ROOT.glob(f"lrpilot/{part}/**/*.py")]:
        for top, other, *_ in ([*names, ""] for names in imported(path)):
            assert top not in TRAINER_MODULES, path
            if top == "lrpilot" and other not in (part, "__version__"):
                assert RANKS[other] < RANKS[part], f"{path} imports lrpilot.{other}"
