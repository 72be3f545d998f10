"""The package as users get it: built, installed elsewhere, and run from their own folder."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from hatchling.builders.wheel import WheelBuilder
from support import ROOT, TINY_FLAGS

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile"]
BUDGET = ["--workers", "1", "--gpu-ids", "-1", "--max-episodes", "2"]
BEST = "trained_models/LRPilot-v0.best.dat"
MODEL = """
import math
from torch import nn

def build(shape, classes):
    import utils.sizes as utils

    layers = nn.Linear(math.prod(shape), utils.WIDTH), nn.ReLU(), nn.Linear(utils.WIDTH, classes)
    return nn.Sequential(nn.Flatten(), *layers)
"""


def call(command, cwd, **variables):
    env = os.environ | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    call([*PIP, "--target", folder / "site", wheel], folder)
    return folder / "site"


def test_the_wheel_adds_one_name_and_one_command(site, tmp_path):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "lrpilot",
    }
    assert "usage: lrpilot" in call([site / "bin/lrpilot"], tmp_path, PYTHONPATH=str(site))


def test_the_installed_command_trains_and_tests_beside_the_users_model_and_utils(site, tmp_path):
    def lrpilot(*arguments):
        return call([sys.executable, "-m", "lrpilot", *arguments], tmp_path, PYTHONPATH=str(site))

    check = f"import lrpilot; assert lrpilot.__file__.startswith({str(site)!r})"
    (tmp_path / "model.py").write_text(check + MODEL)
    (tmp_path / "utils").mkdir()  # with no __init__.py, any utils.py on the path would win
    (tmp_path / "utils/sizes.py").write_text("WIDTH = 7")
    own = ["--architecture", "model:build"]
    output = lrpilot("train", *TINY_FLAGS.split(), *own, *BUDGET)
    assert "on fashion-mini), fine-tuning the shipped controller" in output
    assert "failed" not in output
    assert "Verdict" in output
    assert f"lrpilot test {BEST}" in output

    shutil.rmtree(tmp_path / "utils")
    (tmp_path / "utils.py").write_text("WIDTH = 7")
    (tmp_path / "model.py").write_text(MODEL.replace(".sizes as utils", ""))
    report = lrpilot("test", BEST, *own, "--json", "--num-episodes", "1")
    assert json.loads(report)["val_loss_mean"] > 0


def test_the_example_task_trains_a_controller_and_then_uses_it(site, tmp_path):
    shutil.copy(ROOT / "examples/own_task.py", tmp_path)
    train = ["-m", "lrpilot", "train", "--task", "own_task:task", "--steps", "10", *BUDGET]
    assert "Verdict" in call([sys.executable, *train], tmp_path, PYTHONPATH=str(site))
    output = call([sys.executable, "own_task.py", BEST], tmp_path, PYTHONPATH=str(site))
    assert float(output.split()[-1]) < 0.8
