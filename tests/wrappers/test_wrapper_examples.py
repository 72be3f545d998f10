"""Each example runs briefly. All but one run in this process, to import torch only once."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lrpilot.envs import ENV_IDS

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_limits_and_dataset(example, capsys):
    example("limits_and_dataset")()
    output = capsys.readouterr().out
    assert re.match(r"2[0-3] episodes", output)
    assert "closed: True" in output


def test_multi_task(example, capsys):
    example("multi_task")()
    output = capsys.readouterr().out
    assert "task 2 {'gravity': 24.8}" in output
    assert output.count("validation loss") == 4
    assert "lenet5" in output


def test_action_sequences(example, capsys):
    example("action_sequences")(trials=2)
    best, worst = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert best < worst


def test_reward_network(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent), prepend=":")
    output = subprocess.check_output([sys.executable, EXAMPLES / "reward_network.py"], text=True)
    every_step, at_the_end = output.splitlines()
    last_rewards = every_step[every_step.rindex("[") :]
    assert at_the_end == f"episode: [[0.0, 0.0], [0.0, 0.0], {last_rewards}"


def test_the_learned_reward_nears_the_true_one(example):
    errors = example("learned_reward")(["--rollouts", "20"])
    assert errors[-1] < errors[0] / 2


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_stable_baselines3_trains_on_our_environments(example, env_id):
    model = example("train_with_sb3")(["--env", env_id, "--steps", "32"])
    assert model.num_timesteps == 32
    assert model.policy.action_net.bias.any()  # it starts at zero
    assert all(torch.isfinite(weights).all() for weights in model.policy.parameters())
