"""Folders import one way, no modules import in a circle, and importing changes no library."""

import ast
import graphlib
import subprocess
import sys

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
steering
scheduler pilot
integrations tasks
trainees
envs wrappers
run
commands fitting
cli
"""
RANKS = {name: i for i, line in enumerate(LAYERS.strip().split("\n")) for name in line.split()}


FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("lrpilot/**/*.py")]
}
PARTS = {name.split(".")[1] for name in FILES if "." in name} - {"__main__"}


def imported(source):
    """The project's modules, wherever in the source they are imported."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"a relative import of {node.module}"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [
                name if name in FILES or node.module == "lrpilot" else node.module for name in names
            ]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name in FILES or name.startswith("lrpilot."))


IMPORTS = {
    name: set(imported(path.read_text())) - {"lrpilot.__version__"} for name, path in FILES.items()
}


def test_imports_inside_functions_are_seen():
    source = "def f():\n import utils\n from lrpilot import cli\n from lrpilot.files import x"
    assert set(imported(source)) == {"utils", "lrpilot.cli", "lrpilot.files"}


def test_the_top_level_is_the_trainer():
    assert {name for name in FILES if "." not in name} == {*TRAINER_MODULES, "lrpilot"}


@pytest.mark.parametrize("part", sorted(PARTS))
def test_a_part_imports_only_what_lies_below_it(part):
    for module in (name for name in FILES if f"{name}.".startswith(f"lrpilot.{part}.")):
        for name in IMPORTS[module]:
            assert "." in name, f"{module} imports {name}"
            other = name.split(".")[1]
            assert other == part or RANKS[other] < RANKS[part], f"{module} imports {name}"


def test_no_modules_import_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)


PATCHED = """
import importlib, os, signal, sys
import multiprocessing, torch, torch.distributed.algorithms.join

def snapshot():
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(getattr(module, "__dict__", {}).items()):
            found[name, key] = value
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                found |= {(name, key, inner): part for inner, part in vars(value).items()}
    return found | {("finder", i): each for i, each in enumerate(sys.meta_path + sys.path_hooks)}

def home(value):
    kind = type(value)
    is_code = issubclass(kind, type) or kind is type(home)
    return str(value.__module__ if is_code else kind.__module__).partition(".")[0]

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    start = multiprocessing.get_start_method(allow_none=True)
    state = torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), handlers, start, state

before = settings()
for name in sys.argv[1:]:
    importlib.import_module(name)
assert settings() == before
torch.nn.Linear.planted = sys.modules["lrpilot.errors"].refuse  # shows that a patch is found
ours = {"lrpilot", *sys.argv[1:]}
for place, value in snapshot().items():
    if place[0].partition(".")[0] not in ours and home(value) in ours:
        print(*place)
"""


def test_importing_patches_nothing():
    slow = ("lrpilot.__main__", "lrpilot.integrations.")  # Lightning and transformers take seconds
    modules = [name for name in FILES if not name.startswith(slow)]
    found = subprocess.check_output([sys.executable, "-c", PATCHED, *modules], cwd=ROOT, text=True)
    assert found == "torch.nn.modules.linear Linear planted\n"


@pytest.mark.parametrize("name", [name for name in FILES if ".integrations." in name])
def test_an_integration_only_defines_names(name):
    for node in ast.parse(FILES[name].read_text()).body:
        assert not isinstance(getattr(node, "value", None), ast.Call) or type(node) is not ast.Expr
        assert all(isinstance(target, ast.Name) for target in getattr(node, "targets", []))
