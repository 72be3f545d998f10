"""The family's sweeps, and the warm start that is fitted to them."""

import math
import multiprocessing
import time

import numpy as np
import pytest
import torch
from support import run, settings

from lrpilot import checkpoint
from lrpilot.control.rules import ALL_FEATURES
from lrpilot.tasks.family.basic import fresh_or_trained
from main import build_model
from scripts.supervised.imitate import imitate, informative, level_costs
from scripts.supervised.library import Family
from scripts.supervised.sweep import SPACING, Sweep, practise, sweep

QUICK_SEEDS = [10006, 10010, 10012, 10016, 10024, 10028, 10036, 10058, 10070]


def quick_task(seed):
    return fresh_or_trained(np.random.default_rng(seed), torch.device("cpu"))


@pytest.fixture(scope="module")
def sweeps():
    return [sweep(quick_task(seed), seed) for seed in QUICK_SEEDS]


def test_a_sweep_brackets_the_best_level_and_its_runs_reach_their_targets(sweeps):
    for found in sweeps:
        assert 0 < found.losses.argmin() < len(found.losses) - 1
        np.testing.assert_allclose(np.diff(found.targets), SPACING)
        lasted = np.isfinite(found.losses)
        settled = found.levels[lasted, 12:].mean(axis=1)
        reached = abs(settled - found.targets[lasted]) < 0.4
        assert reached.sum() >= 2  # guards may lift the lowest, and hold back the highest


def test_a_diverged_run_has_an_infinite_loss_and_no_later_levels():
    (task := quick_task(10006)).data.train.x.fill_(math.nan)
    found = sweep(task, 10006)
    assert found.losses[-1] == math.inf
    assert np.isnan(found.levels[-1, -1])
    found.losses[:2] = 2.0, 1.0
    assert np.isfinite(level_costs(found)).all()
    assert informative(found)
    for losses in ([1.0, 1.01], [math.inf, math.inf]):
        assert not informative(Sweep(found.targets, np.array(losses), found.levels, None))


def test_imitation_heads_for_the_best_level_of_an_unseen_task(sweeps):
    def middle_actions(actor):
        memory, actions = actor.initial_state(len(unseen.losses)), []
        for observations in unseen.observations.swapaxes(0, 1):
            action, memory = actor.act(observations, memory)
            actions.append(action[:, 0])
        return np.mean(actions[10:24], axis=0)

    *fitted, unseen = sweeps
    actor = build_model(settings(family=True, controls="all")).actor
    assert np.ptp(middle_actions(actor)) < 0.05
    imitate(actor, fitted, updates=80, seed=0)
    actions = middle_actions(actor)
    assert actions[0] > 0.1
    assert actions[-1] < -0.1


def test_practice_runs_follow_the_actor():
    actor = build_model(settings(family=True, controls="all")).actor
    for direction in (1, -1):
        torch.nn.init.constant_(actor.head.bias, direction * 0.3)
        levels, observations = practise(quick_task(10028), 0, actor)  # no guard is in its way
        assert (direction * (levels[:, 8] - levels[:, 0]) > 1).all()
        assert observations.shape == (*levels.shape, len(ALL_FEATURES))


def test_sweeps_are_reused_and_the_callers_own_children_live_on(tmp_path):
    own = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,))
    own.start()
    try:
        (first,) = Family(tmp_path).sweeps(QUICK_SEEDS[:1])
        assert own.is_alive()
    finally:
        own.kill()
    stored = (tmp_path / "sweeps.jsonl").read_bytes()
    np.testing.assert_equal(vars(Family(tmp_path).sweeps(QUICK_SEEDS[:1])[0]), vars(first))
    assert (tmp_path / "sweeps.jsonl").read_bytes() == stored


def test_the_trainer_goes_on_from_a_warm_start(tmp_path):
    command = "scripts/warm_start.py --tasks 1 --updates 20"
    result = run(command, tmp_path)
    assert result.returncode == 0, result.stderr
    latest = tmp_path / "trained_models/LRPilot-v0.dat"
    warm = checkpoint.load(latest)
    assert warm["actor"]["observations"] == len(ALL_FEATURES)
    assert not warm["model"]["actor.head.weight"][1:].any()
    assert "Choose another --save-model-dir" in run(command, tmp_path).stderr

    flags = "--architecture mlp --update-freq 1 --test-episodes 1 --max-episodes 8"
    result = run(f"main.py --load --workers 1 --gpu-ids -1 --lr 1e-9 {flags}", tmp_path)
    assert result.returncode == 0, result.stderr
    after = checkpoint.load(latest)
    assert after["updates"] > 0
    assert not after["settings"]["family"]
    heads = [state["model"]["actor.head.weight"][0] for state in (after, warm)]
    torch.testing.assert_close(*heads)
