"""The task family, its sweeps, and the warm start that is fitted to them."""

import math
import multiprocessing
import time

import numpy as np
import pytest
import torch
from support import run, settings

from lrpilot import checkpoint
from lrpilot.control.all_controls import ALL_FEATURES
from lrpilot.tasks.family.designs import SHARES, draw_design
from lrpilot.tasks.family.draw import draw_task
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from main import build_model
from scripts.supervised.imitate import imitate, informative, level_costs
from scripts.supervised.library import family_sweeps
from scripts.supervised.sweep import SPACING, Sweep, practise, sweep

CPU = torch.device("cpu")
QUICK_SEEDS = [10006, 10010, 10012, 10016, 10024, 10028, 10036, 10058, 10070]


def test_the_family_is_wide_and_seeded():
    designs = [draw_design(np.random.default_rng(seed)) for seed in range(10000, 10060)]
    names = " ".join(design.name for design in designs)
    for kind in ("mlp", "convnet", "residual", "transformer", "patch", "lstm", "batch", "none"):
        assert kind in names
    tasks = [draw_task(seed, CPU) for seed in (*QUICK_SEEDS, 10008, 10031)]
    assert {task.optimizer.name for task in tasks} == {"adam", "adamw", "sgd"}
    assert max(task.steps for task in tasks) > 30 * min(task.steps for task in tasks)
    again = draw_task(10008, CPU)
    assert again.name.startswith("partly trained")
    torch.testing.assert_close(again.new_model(0).state_dict(), tasks[-2].new_model(0).state_dict())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SHARES, ids=lambda kind: kind.__name__)
def test_every_kind_stacks(kind, seed, monkeypatch):
    monkeypatch.setattr("lrpilot.tasks.family.draw.draw_design", kind)
    monkeypatch.setattr("lrpilot.tasks.family.draw._fine_tuning", lambda rng, task, *rest: task)
    task = draw_task(seed, CPU)
    stack, single = Stack(task, [1, 2]), Trainee(task, 2, fast=False)
    stacked, alone = stack.train([[1e-2] * 5, [1e-5] * 3]), single.train([[1e-5] * 3])
    torch.testing.assert_close(stacked.losses[1, :3], alone.losses[0], rtol=5e-3, atol=1e-4)
    torch.testing.assert_close(stacked.sample[1, :2], alone.sample[0, :2], rtol=0.05, atol=2e-4)
    assert (
        torch.cosine_similarity(stacked.sample[1, 2].ravel(), alone.sample[0, 2].ravel(), 0) > 0.9
    )
    losses = [trainees.evaluate(task.data.val).loss[-1] for trainees in (stack, single)]
    torch.testing.assert_close(*losses, rtol=5e-3, atol=1e-4)
    assert stack.network == single.network


@pytest.fixture(scope="module")
def sweeps():
    return [sweep(draw_task(seed, CPU), seed) for seed in QUICK_SEEDS]


def test_a_sweep_brackets_the_best_level_and_its_runs_reach_their_targets(sweeps):
    for found in sweeps:
        assert 2 <= found.losses.argmin() < len(found.losses) - 1
        np.testing.assert_allclose(np.diff(found.targets), SPACING)
        lasted = np.isfinite(found.losses)
        settled = found.levels[lasted, 12:].mean(axis=1)
        np.testing.assert_allclose(settled, found.targets[lasted], atol=0.4)


def test_a_diverged_run_has_an_infinite_loss_and_no_later_levels():
    found = sweep(draw_task(10066, CPU), 10066)
    assert found.losses[-1] == math.inf
    assert np.isnan(found.levels[-1, -1])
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
    actor = build_model(settings(family=True)).actor
    assert np.ptp(middle_actions(actor)) < 0.05
    imitate(actor, fitted, updates=80, seed=0)
    actions = middle_actions(actor)
    assert actions[0] > 0.1
    assert actions[-1] < -0.1


def test_practice_runs_follow_the_actor():
    actor = build_model(settings(family=True, controls="all")).actor
    for direction in (1, -1):
        torch.nn.init.constant_(actor.head.bias, direction * 0.3)
        levels, observations = practise(draw_task(QUICK_SEEDS[0], CPU), 0, actor)
        assert (direction * (levels[:, 8] - levels[:, 0]) > 1).all()
        assert observations.shape == (*levels.shape, len(ALL_FEATURES))


def test_sweeps_are_reused_and_the_callers_own_children_live_on(tmp_path):
    own = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,))
    own.start()
    try:
        (first,) = family_sweeps(QUICK_SEEDS[:1], tmp_path)
        assert own.is_alive()
    finally:
        own.kill()
    stored = (tmp_path / "sweeps.jsonl").read_bytes()
    np.testing.assert_equal(vars(family_sweeps(QUICK_SEEDS[:1], tmp_path)[0]), vars(first))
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
    assert (after["settings"]["family"], after["settings"]["noise"]) == (False, "held")
    heads = [state["model"]["actor.head.weight"][0] for state in (after, warm)]
    torch.testing.assert_close(*heads)
