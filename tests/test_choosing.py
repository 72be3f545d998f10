"""Several tasks in one environment, lengths that vary, and networks of other widths."""

import collections
import math

import gymnasium
import numpy as np
import own_tasks
import pytest
import torch
from support import make, make_vec, settings

from lrpilot.commands.compare.settings import Job
from lrpilot.envs import PILOT
from lrpilot.envs.choosing import at_drawn_length
from lrpilot.envs.options import EnvOptions
from lrpilot.errors import UserError
from lrpilot.run.inheritance import inherited
from lrpilot.run.records import shareable
from lrpilot.tasks.architectures import find_builder

STAND_INS = {"stand_in_widths": [4, 8], "steps_range": [4, 12], "max_steps": 2}


def played(env, seed):
    """The task's name, the steps that were taken and the final loss."""
    env.reset(seed=seed)
    episode = env.unwrapped.batch.episodes[0]
    while not episode.done:
        info = env.step(np.zeros(env.action_space.shape))[-1]
    return episode.task.name, episode.controller.step, info["val_loss"]


def test_a_seed_chooses_the_task_and_the_length():
    tasks = ["own_tasks:regression", own_tasks.nesterov]
    env = gymnasium.make(PILOT, task=tasks, steps_range=(3, 9), max_steps=2)
    runs = [played(env, seed) for seed in range(8)]
    assert {name for name, _, _ in runs} == {"own_tasks:regression", "nesterov"}
    assert len(lengths := {steps for _, steps, _ in runs}) > 2
    assert lengths <= set(range(3, 10))
    assert [played(env, seed) for seed in (5, 2)] == [runs[5], runs[2]]


def test_a_drawn_length_plays_as_that_length_given_outright_on_a_trainee_that_is_kept():
    env, trainees = make(**STAND_INS), set()
    for seed in range(6):
        name, steps, loss = played(env, seed)
        trainees.add(env.unwrapped.batch.trainee_rows[0][0])
        alone = make(width=int(name.split()[3]), steps=steps, max_steps=2)
        assert played(alone, seed) == (name, steps, loss)
    assert len(trainees) == 2


def test_stacked_slots_that_change_their_tasks_play_as_single_environments():
    envs, env = make_vec(3, autoreset_mode="Disabled", **STAND_INS), make(**STAND_INS)
    for first in (0, 3, 6):
        envs.reset(seed=first)
        for _ in range(2):
            losses = envs.step(np.zeros((3, 1)))[-1]["val_loss"]
        assert losses == pytest.approx([played(env, first + i)[2] for i in range(3)], rel=1e-4)


def test_lengths_are_log_uniform_and_share_the_task():
    task, options = own_tasks.regression("cpu"), EnvOptions(steps_range=(2, 7))
    drawn = [at_drawn_length(task, seed, options) for seed in range(2000)]
    counts = collections.Counter(one.steps for one in drawn)
    shares = {steps: math.log((steps + 1) / steps, 4) for steps in range(2, 8)}
    assert {steps: n / 2000 for steps, n in counts.items()} == pytest.approx(shares, abs=0.03)
    assert all(one.traits is task.traits and one.train is task.train for one in drawn)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": [own_tasks.piloted, own_tasks.nesterov]}, "piloted uses Pilot and nesterov"),
        (
            {"task": [own_tasks.nesterov, own_tasks.changed(metric=own_tasks.mse, maximize=True)]},
            "maximises its metric and nesterov",
        ),
        ({"task": []}, "empty list"),
        ({"steps_range": (9, 3)}, "LOW and HIGH in that order"),
        ({"steps_range": 9}, "LOW and HIGH"),
        ({"architecture": "lenet5", "stand_in_widths": [8]}, "lenet5 has one width"),
        ({"task": "a:b", "stand_in_widths": [8]}, "task and stand_in_widths"),
    ],
)
def test_what_cannot_be_played_is_refused_by_name(options, message):
    with pytest.raises(UserError, match=message):
        make(**options)


def test_a_command_of_one_run_takes_one_task():
    assert Job(task=("own_tasks:nesterov",)).build().name == "own_tasks:nesterov"
    with pytest.raises(UserError, match=r"a:b, a:c.*Give one task"):
        Job(task=("a:b", "a:c")).build()


def test_a_checkpoint_chooses_none_of_its_tasks():
    given = {"task": ("a:b", "/far/away/c.py:d"), "steps": 7}
    state = {"settings": shareable(vars(settings(**given)))}
    with pytest.raises(UserError, match=r"add --task a:b \.\.\./c.py:d, with its whole path"):
        inherited(state, {})
    assert inherited(state, {"task": given["task"]})["steps"] == 7
    one = {"settings": state["settings"] | {"task": "a:b"}}
    assert inherited(one, {"task": ("a:b",)})["steps"] == 7


@pytest.mark.parametrize("name", ["resnet18", "resnet18-cifar"])
def test_a_narrow_resnet_has_the_stock_layers_with_fewer_channels(name):
    with torch.device("meta"):
        stock, given = (find_builder(name, width)((1, 28, 28), 10) for width in (None, 64))
    narrow = find_builder(name, 8)((1, 28, 28), 10)
    assert type(given) is type(stock)
    for key, wide in stock.state_dict().items():
        thin = narrow.state_dict()[key]
        assert thin.shape == tuple(n // 8 if n >= 64 else n for n in wide.shape), key
    assert narrow(torch.zeros(2, 1, 28, 28)).shape == (2, 10)
