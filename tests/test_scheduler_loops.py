"""PilotLR in loops that call it wrongly, change their length, or go wrong."""

import contextlib
import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from scheduler_runs import Run, Stumbling, assert_close, assert_replays, network
from support import lively_checkpoint, schedule_for
from torch import nn
from torch.optim import SGD, lr_scheduler

from lrpilot import checkpoint
from lrpilot.commands.export import _read_state
from lrpilot.control.controller import Controller
from lrpilot.control.controls import ACTIONS
from lrpilot.control.formulations import FORMULATIONS
from lrpilot.envs import DISCRETE
from lrpilot.errors import UserError

pytestmark = pytest.mark.filterwarnings("error:.*pilot")


@contextlib.contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(text in str(warning.message) for warning in caught) == 1


def reporting(report, kind=Run, **options):
    run = kind(**options)
    run.report = partial(report, run)
    return run


def every(count):
    return lambda run, loss: (run.taken + 1) % count or run.scheduler.step(loss)


@pytest.mark.parametrize(("epoch", "total", "stops_at"), [(20, 200, 20), (20, 10, 20), (4, 60, 8)])
def test_a_call_for_each_epoch_is_stopped_with_the_cure(epoch, total, stops_at):
    run = reporting(every(epoch), steps=total)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(UserError, match=r'once an epoch.*"interval": "step"'):
            run.run(100)
    assert len(run.rates) == stops_at
    assert np.max(run.rates) < 1e-3


def test_a_scheduler_that_is_never_called_says_so():
    with warns_once("has not been called"):
        reporting(lambda run, loss: None).run(120)


def test_short_gaps_and_a_single_long_one_work():
    def pausing(run, loss):
        return 100 < run.taken < 150 or run.scheduler.step(loss)

    for report in (every(3), pausing):
        with warns_once("should follow every optimizer step"):
            run = reporting(report, steps=300).run(300)
        steps = [entry["step"] for entry in run.entries()]
        assert len(set(steps)) == len(steps) == 30
        assert run.scheduler.finished
        assert run.held_out() < 0.2


@pytest.mark.parametrize(
    "report",
    [
        lambda run, loss: run.scheduler.step(run.taken // 20),
        lambda run, loss: run.scheduler.step(np.int64(run.taken)),
        lambda run, loss: run.scheduler.step(run.taken / 30),
        lambda run, loss: run.scheduler.step(epoch=0),
    ],
)
def test_an_epoch_in_place_of_the_loss_is_noticed(report):
    with pytest.raises(UserError, match="given an epoch"):
        reporting(report).run(5)


def test_plain_numbers_are_still_losses():
    run = reporting(lambda run, loss: run.scheduler.step(loss.item()))
    assert run.run(10).rates == Run().run(10).rates


def test_other_schedulers_are_refused():
    run = Run()
    other = lr_scheduler.LinearLR(run.optimizer)
    with pytest.raises(UserError, match="SequentialLR"):
        lr_scheduler.SequentialLR(run.optimizer, [other, run.scheduler], [10])
    for order in (1, -1):
        run = reporting(lambda run, loss: (run.scheduler.observe(loss), run.chain.step()))
        both = [run.scheduler, lr_scheduler.ExponentialLR(run.optimizer, 0.9)]
        run.chain = lr_scheduler.ChainedScheduler(both[::order])
        with pytest.raises(UserError, match="Something besides lrpilot"):
            run.run(4)


@pytest.mark.parametrize("unfreezes_at", [10, 30])
def test_a_resume_after_unfreezing(controller, unfreezes_at):
    def start(frozen):
        model = network()
        model[0].requires_grad_(not frozen)
        return Run(model=model, groups=nn.Module.parameters, **controller)

    first = start(frozen=True).run(unfreezes_at)
    first.model.requires_grad_(True)
    second = start(frozen=False).resume(first.run(30 - unfreezes_at))
    assert second.run(30).rates == first.run(30).rates


def test_a_save_between_the_optimizers_step_and_the_schedulers(controller):
    first = Run(**controller)
    first.scheduler.observe(first.optimize())
    second = Run(**controller).resume(first)
    for run in (first, second):
        run.scheduler.step()
        run.taken += 1
    assert second.run(20).rates == first.run(20).rates


@pytest.mark.parametrize(("stop", "total"), [(60, 150), (30, 150), (30, 40), (2, 600), (60, None)])
def test_a_resume_with_a_new_length_plans_the_rest_anew(controller, stop, total):
    first = Run(**controller).run(stop)
    run, other_order = (
        Run(steps=total, **controller).resume(first, ["model", *order])
        for order in (["optimizer", "scheduler"], ["scheduler", "optimizer"])
    )
    end = min(total or 150, 150)
    run.run(end - stop)
    assert other_order.run(5).rates == run.rates[: stop + 5]
    schedule = run.scheduler._controller.schedule
    shapes = np.array([schedule.shape(step) for step in range(stop, end)])
    assert run.scheduler.finished == (end == total)
    assert shapes[-1] < 0.06 if end == total else shapes[-1] > 0.8
    assert shapes.max() > 0.5
    assert np.diff(shapes).max() < 0.1  # it warms up again
    assert run.entries()[-1]["step"] > stop
    assert_replays(run)


def test_a_replanned_run_resumes_under_either_length_and_can_be_copied():
    first = Run().run(50)
    first.scheduler.replan(200)
    first.run(5)
    others = [Run(steps=60).resume(first), Run(steps=200).resume(first), copy.deepcopy(first)]
    assert [other.run(20).rates for other in others] == [first.run(20).rates] * 3


def test_more_epochs_train_on():
    first = Run().run(60)
    longer = Run(steps=240).resume(first).run(180)
    assert longer.held_out() < 0.6 * first.held_out()


def test_a_resume_heeds_a_new_cap_and_keeps_a_length_that_is_already_past():
    first = Run().run(30)
    assert np.max(Run(max_lr=1e-4).resume(first).run(5).rates[30:]) <= 1e-4 < first.rates[-1][0]
    with warns_once("keeps the saved 60"):
        second = Run(steps=20).resume(first)
    assert second.run(30).rates == first.run(30).rates
    with pytest.raises(UserError, match="60 steps have been taken"):
        first.scheduler.replan(60)
    with pytest.raises(UserError, match="max_steps"):
        Run(steps=-1)


@pytest.mark.parametrize("total", [None, 700])
def test_the_decay_can_be_asked_for_at_any_time(controller, total, tmp_path):
    run = Run(steps=total, **controller).run(200)
    assert not run.scheduler.finished
    assert run.scheduler.decay() == 50
    assert run.run(20).scheduler.decay() == 30  # asking again does not put it off
    resumed = Run(steps=total, **controller).resume(run)
    assert resumed.run(30).rates == run.run(30).rates
    assert run.scheduler.finished
    assert run.scheduler.decay() == 0
    shapes = [run.scheduler._controller.schedule.shape(step) for step in range(200, 250)]
    assert_close(shapes, shapes[0] * np.arange(50, 0, -1) / 50)
    assert shapes[0] > 0.7
    assert_replays(run)
    torch.save({"scheduler": run.scheduler.state_dict()}, tmp_path / "state.pt")
    assert _read_state(tmp_path / "state.pt")["last_epoch"] == 250


@pytest.mark.parametrize("decisions", [1, 6, 30])
def test_a_run_without_an_end_keeps_deciding_ever_more_rarely(decisions):
    steering = Controller(schedule_for("LRPilot-v0", None, decisions), True)
    while steering.step < 10**7:
        steering.act(0.0)
        steering.update([], steering.schedule.end - steering.step)
        assert steering.decision_due
    assert 10 < len(steering.history) < 120
    assert steering.controls().rate > 0.8 * steering.schedule.level


def test_a_controller_of_the_rate_itself_decays_too(tmp_path):
    path = lively_checkpoint(tmp_path / "c.dat", DISCRETE)
    run = Run(steps=None, checkpoint=path, validate=lambda: (1.0, torch.ones(4, 3))).run(20)
    rates = run.run(run.scheduler.decay(20)).rates
    assert rates[-1][0] < 0.1 * rates[19][0]
    assert_replays(run)


def validating(losses, **options):
    def report(run, loss):
        run.scheduler.observe_validation(losses(run.taken))
        run.scheduler.step(loss)

    return reporting(report, **options).run(60)


@pytest.mark.parametrize("controls", ["level", "all"])
def test_the_level_does_not_climb_while_the_validation_loss_worsens(controls):
    controller = {"checkpoint": checkpoint.shipped_for(controls)}
    free = validating(lambda step: 1 / (1 + step), **controller)
    if controls == "level":  # which never reads that loss
        assert free.rates == Run(**controller).run(60).rates
    held = validating(lambda step: torch.tensor(1 + step / 100), **controller)
    climbs = [np.diff([e["level"] for e in run.entries()[1:]]).max() for run in (held, free)]
    assert climbs[0] <= 0 < climbs[1]
    assert_replays(held)


def test_the_level_climbs_again_when_the_validation_loss_improves():
    levels = [entry["level"] for entry in validating(lambda step: -abs(step - 6.0)).entries()]
    assert levels[6] <= levels[1] < levels[-1] / 10


@pytest.mark.parametrize(("env_id", "controls"), FORMULATIONS)
def test_no_rule_climbs_on_a_worsening_or_undefined_validation_loss(env_id, controls):
    up = {"exponent": 1.0, "factor": 1.05, "choice": 0}[FORMULATIONS[env_id, controls].action]
    up = [up, up] + [0.0] * (len(ACTIONS) - 2) if controls == "all" else up
    for latest, climbs in ((0.9, True), (1.1, False), (np.nan, False)):
        steering = Controller(schedule_for(env_id, 100, 10, 1e-3, controls), True)
        steering.validation.observe(1.0)
        steering.validation.observe(latest)
        steering.act(up)
        last = steering.schedule.end - 1
        assert (
            steering.schedule.controls(last).rate / steering.schedule.shape(last) > 1.001e-3
        ) == climbs


class Weighted(Run):
    def __init__(self, weight, **options):
        super().__init__(**options)
        self.weight = weight

    def loss(self):
        return self.weight(self.taken) * super().loss()


@pytest.mark.parametrize(
    ("off", "total"), [(range(40), 200), (range(2), 3000), (range(60, 100), 200)]
)
def test_no_decision_is_spent_while_the_loss_is_switched_off(controller, off, total):
    run = Weighted(lambda step: float(step not in off), steps=total, **controller).run(200)
    inside = [entry for entry in run.entries()[1:] if entry["step"] - 1 in off]
    assert len(inside) <= (off.start > 0)  # a window that began before it still counts
    assert controller or (not run.entries("back-off") and run.held_out() < 0.3)
    assert_replays(run)


def test_a_gradient_outside_the_sample_is_not_waited_for():
    run = Run(groups=nn.Module.parameters)
    for layer in (0, 2, 4):
        run.model[layer].weight.register_hook(torch.zeros_like)
    with warns_once("weights that do not move"):
        assert len(run.run(60).entries()) == 30


def test_each_way_to_run_away_gets_one_warning():
    with warns_once("waiting for a gradient"):
        assert len(Weighted(lambda step: 0.0).run(60).entries()) == 1
    level_only = {"make": SGD, "checkpoint": checkpoint.shipped_for("level")}
    with warns_once("upper bound"):
        Weighted(lambda step: 1e-8, **level_only).run(60)
    with warns_once("lower bound"):
        Weighted(lambda step: 1e10, **level_only).run(60)
    with warns_once("backed off repeatedly"):
        Run(partial(Stumbling, wrong_rates={15: 10.0, 30: 1e3, 45: 1e5})).run(60)

    def put_back(run, loss):
        run.model.load_state_dict(kept)
        run.scheduler.step(loss)

    kept = network().state_dict()
    with warns_once("weights that do not move"):
        run = reporting(put_back).run(30)
        reporting(put_back).resume(run).run(30)
