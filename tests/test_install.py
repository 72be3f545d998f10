"""The package as users get it: built, installed elsewhere, and run from their own folder."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TINY_FLAGS

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
MODEL = """
import math
from torch import nn

def build(shape, classes):
    import utils

    layers = nn.Linear(math.prod(shape), utils.WIDTH), nn.ReLU(), nn.Linear(utils.WIDTH, classes)
    return nn.Sequential(nn.Flatten(), *layers)
"""


def call(command, cwd, **variables):
    env = os.environ | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that the test sees uncommitted work too."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "lrpilot", folder / "lrpilot")
    others = ("pyproject.toml", "README.md", "LICENSE", ".gitignore")
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in others)]:
        shutil.copy(path, folder)
    git = "git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init -q", "add .", "commit -qm test"):
        call(f"{git} {command}".split(), folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_command_trains_and_tests(source, tmp_path, way):
    site, home = tmp_path / "site", tmp_path / "home"
    home.mkdir()
    flags = [*TINY_FLAGS.split(), "--architecture", "model:build"]
    if way == "wheel":
        call([*PIP, "wheel", *OFFLINE, source], tmp_path)
        (package,) = tmp_path.glob("*.whl")
        (home / "model.py").write_text(MODEL)
        (home / "utils.py").write_text("WIDTH = 7")
    else:
        package = f"git+{source.as_uri()}"
        (home / "model.py").write_text(MODEL.replace("import utils", "import utils.sizes as utils"))
        (home / "utils").mkdir()  # with no __init__.py, any utils.py on the path would win
        (home / "utils/sizes.py").write_text("WIDTH = 7")
    call([*PIP, "install", *OFFLINE, "--target", site, package], tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "lrpilot",
    }

    command, path = site / "bin/lrpilot", {"PYTHONPATH": str(site)}
    path["PATH"] = f"{command.parent}{os.pathsep}{os.environ['PATH']}"
    budget = ["--workers", "1", "--gpu-ids", "-1", "--max-episodes", "4"]
    output = call([command, "train", *flags, *budget], home, **path)
    assert "on fashion-mini), fine-tuning the shipped controller" in output
    assert "failed" not in output
    best = "trained_models/LRPilot-v0.best.dat"
    assert f"lrpilot test {best}" in output
    report = call([command, "test", best, "--json", "--num-episodes", "1"], home, **path)
    assert json.loads(report)["val_loss_mean"] > 0
    assert "Verdict" in output
    if way == "wheel":
        shutil.copy(ROOT / "examples/own_task.py", home)
        task = ["--task", "own_task:task", "--steps", "10", "--overwrite"]
        assert "Verdict" in call([command, "train", *task, *budget], home, **path)
        output = call([sys.executable, "own_task.py", best], home, **path)
        assert float(output.split()[-1]) < 0.8
