"""A target: it is only judged on, and budgets and costs are counted in its runs."""

import contextlib
import math
import time
import types

import own_tasks
import pytest
from support import TINY, lively_checkpoint, settings

import lrpilot
from lrpilot import checkpoint
from lrpilot.envs import PILOT
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.errors import UserError
from lrpilot.run import timing
from lrpilot.run.cluster import Cluster
from lrpilot.run.cost import estimate
from lrpilot.run.ending import Ending
from lrpilot.run.journal import Journal
from lrpilot.run.plan import plan_run
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import env_keywords, resolve
from lrpilot.run.timing import Seconds
from lrpilot.terminal import StatusLine
from main import build_model
from test import checkpoint_first

SMALL = {"workers": 1, "gpu_ids": -1, "max_steps": 3}
STAND_IN = {"task": "own_tasks:regression"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def surveyed(**given):
    with contextlib.ExitStack() as held:
        plan = plan_run({"workers": 1, "gpu_ids": (-1,), **given}, Cluster(), held)
    assert not plan.problems
    build_model(plan.args, plan)
    return plan


def test_only_the_verdict_plays_the_target_and_says_what_it_cost(folder, capsys):
    def counted(model, batch):
        if model.training:
            with (folder / "steps").open("a") as file:
                file.write(".")
        return own_tasks.mse(model, batch) + 100

    real = own_tasks.changed(loss=counted, steps=100, name="real")
    tasks = [own_tasks.regression, own_tasks.changed(clip=None)]
    result = lrpilot.fit(tasks, target=real, steps_range=(5, 10), **SMALL)
    (start, *records, end), verdict = result.metrics, result.verdict
    assert 600 < len((folder / "steps").read_text()) <= 600 + 1 + 10  # the trial, and the timing
    assert all(r.get("val_loss", r.get("val_loss_mean", 0)) < 50 for r in records)
    assert min(verdict["trained"], verdict["start"]) > 100
    assert (verdict["verdict_runs"], verdict["seeds"], verdict["default"]) == (6, 3, None)
    assert verdict["target"] == start["target"] == "real, 100 steps"
    assert "on the target (real, 100 steps)" in verdict["message"]
    assert "took 6 runs of the target" in verdict["message"]
    assert end["episodes"] >= 32
    assert end["cpu_seconds"] >= 3 * start["estimate"]["run_cpu_seconds"]
    assert verdict["training_cpu_seconds"] == pytest.approx(end["cpu_seconds"], abs=1e-3)
    before, _, after = capsys.readouterr().out.partition("Test after")
    assert ("Estimated cost" in before, end["outlook"]["message"] in after) == (True, True)

    state = checkpoint.load("trained_models/LRPilot-v0.dat")
    assert state["settings"]["task"] == tuple(
        f"{name} (given to lrpilot.fit)" for name in ("regression", "task 2")
    )
    state["settings"]["target"] = "trap:main"
    checkpoint.save(state, folder / "trained_models/LRPilot-v0.dat")
    plan = surveyed(load=True, max_time=9, **STAND_IN)
    assert (plan.args.target, plan.target) == (None, None)
    assert "'trap:main'. For it, add --target" in plan.notes[0]


def test_the_time_limit_cuts_off_a_target_that_is_slower_than_it_was_timed(folder):
    plan = surveyed(**STAND_IN, target="own_tasks:stalls", max_time=600)
    progress = SharedProgress(plan.args, began=time.monotonic() - 598)
    progress.counts[1, :2] = 2, 1
    state = checkpoint.load(lively_checkpoint(plan.args.latest_path, PILOT, controls="all"))
    ending = Ending(plan.args, plan, Journal(plan, progress, StatusLine(), writes=False), state)
    ending.hold(types.SimpleNamespace(running=[]), lambda stage, end: not time.sleep(0.05))
    assert (ending.verdict["outcome"], ending.result) == ("unfinished", plan.args.latest_path)


def test_the_flags_own_network_is_the_target_of_its_stand_ins():
    plan = surveyed(**TINY, stand_in_widths=(4, 8), steps_range=(6, 9), width=32, steps=40)
    assert plan.args.trainee == "mlp of width 4 or 8 on fashion-mini"
    assert plan.target == "mlp of width 32 on fashion-mini, adam, 40 steps of 32"
    assert (plan.args.target_runs, plan.args.max_time, plan.notes[1:]) == (3, None, [])
    named = surveyed(**STAND_IN, steps=5, target="own_tasks:nesterov", max_episodes=2)
    assert (named.target, named.args.target_runs) == ("own_tasks:nesterov, 30 steps", None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target": "own_tasks:missing"}, "no function 'missing'"),
        ({"target": own_tasks.changed(loss=lambda model, batch: 1.0)}, "returned a float"),
        ({"target": "own_tasks:piloted"}, r"piloted \(the target\) uses Pilot and own_tasks:reg"),
        (
            {"target": own_tasks.changed(steps=10**9), "max_time": 600},
            "--max-time is 600, but the verdict's 6 runs",
        ),
    ],
)
def test_a_bad_target_is_refused_before_any_training(given, message, monkeypatch):
    monkeypatch.setattr(timing, "_ENOUGH_SECONDS", 0)
    with pytest.raises(UserError, match=message):
        surveyed(**STAND_IN, **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_target_runs": 3}, "needs a target"),
        ({"target": "a:b", "task": ("a:c", "a:b")}, "never trained on"),
        ({"target": "a:b", "env": "CartPole-v1"}, "not for --env CartPole-v1"),
        ({"target": "a:b", "verdict_runs": 5}, "an even number"),
        ({"verdict_runs": 4, "verdict_seeds": 4}, "both size the verdict"),
    ],
)
def test_flags_that_do_not_fit_together_are_refused(given, message):
    (problem,) = resolve(given)[1]
    assert message in problem


def test_a_few_steps_tell_the_time_of_a_run(monkeypatch):
    """On a clock that only the loss moves: 1 s a step, and 1 s for each of two held-out batches."""
    now = [0.0]

    def ticking(model, batch):
        now[0] += 1
        return own_tasks.mse(model, batch)

    clocks = types.SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: now[0] / 2)
    monkeypatch.setattr(timing, "time", clocks)
    tasks = [own_tasks.changed(loss=ticking, steps=steps) for steps in (100, 300)]
    batch = EpisodeBatch(PILOT, 1, "cpu", env_keywords(PILOT, settings(task=tasks)))
    before, run = now[0], 200 + 9 * 2
    assert timing.time_episode(batch) == pytest.approx((run, run / 2), abs=0.1)
    assert now[0] - before < 0.15 * run


@pytest.mark.parametrize(
    ("given", "episode", "expected"),
    [
        ({}, 2, (90, 180, 3, 360)),
        ({}, 30, (32, 960, 16, 360)),
        ({"max_target_runs": 1}, 30, (2, 60, 1, 360)),
        ({"max_time": 600, "verdict_runs": 4}, 2, (180, 360, 6, 240)),
        ({"max_episodes": 15, "verdict_seeds": 3}, 2, (15, 30, 0.5, 540)),
    ],
)
def test_the_estimate_goes_by_the_budget_that_ends_first(given, episode, expected):
    args = settings(target="a:b", **given)
    found = estimate(args, Seconds(episode, episode), Seconds(60, 60))
    figures = found.episodes, found.training_seconds, found.training_runs, found.verdict_seconds
    assert figures == pytest.approx(expected)
    assert f"verdict   {expected[3] // 60} min, {expected[3] // 60} runs of" in found.message(args)


def test_an_endless_run_is_said_to_be_so():
    args = settings(max_time=math.inf)
    assert "until it is stopped" in estimate(args, Seconds(1, 1), Seconds(1, 1)).message(args)


@pytest.mark.parametrize(("given", "used"), [({}, 0.5), ({"max_target_runs": 3}, 1.0)])
def test_only_the_default_budget_waits_for_enough_episodes(given, used):
    progress = SharedProgress(args := settings(target="a:b", **given))
    progress.limit_cpu(args, run_cpu_seconds=10)
    progress.resume({"episodes": 99, "updates": 9, "cpu_seconds": 500.0}, same_budget=False)
    assert progress.share_used == 0
    progress.counts[1] = [16, 0, 0, 0, 30.0]
    assert (progress.share_used, progress.totals()["cpu_seconds"]) == (used, 530)


def test_the_test_script_takes_its_checkpoint_after_the_tasks_too():
    words = ["--task", "a:b", "a:c", "best.dat", "--json"]
    assert checkpoint_first(words) == ["best.dat", "--task", "a:b", "a:c", "--json"]
