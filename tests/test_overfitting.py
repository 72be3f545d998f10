"""A validation loss that the training loss leaves behind lowers the level."""

import functools
import math
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scheduler_runs import Run, assert_replays, batch
from support import swept
from torch import nn

from lrpilot import PilotLR, checkpoint, param_groups
from lrpilot.control.overfitting import BRAKE, MOST_BRAKES, Validation
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.data import load_splits

STEPS = 320


def ceilings(pairs, noise=0.0, past_warmup=True):
    """After each (validation loss, training loss), at a level of 1."""
    brake, rng, found = Validation(), np.random.default_rng(0), []
    for brake.pending, training in pairs:
        brake.update((training * rng.lognormal(0, noise, 20)).tolist(), 1.0, past_warmup)
        found.append(brake.ceiling)
    return found


@pytest.mark.parametrize("unit", [1, 1000])
def test_it_brakes_on_a_gap_and_lets_go_when_the_validation_loss_follows_again(unit):
    pairs = [(2.0, 2.0), (1.5, 1.4), (1.5, 1.0), (1.49, 0.98), (1.2, 0.9)]
    found = ceilings([(unit * validation, training) for validation, training in pairs])
    assert found == [math.inf, math.inf, 1 / BRAKE, 1 / BRAKE, math.inf]


@pytest.mark.parametrize(
    ("pairs", "options"),
    [
        ([(2 * 0.7**i, 0.6**i) for i in range(8)], {}),
        ([(1 + i / 10, 1.0) for i in range(8)], {}),
        ([(1.0, 1.0)] * 30, {"noise": 0.7}),
        ([(1.0, 1.0), (1.0, 0.5)], {"past_warmup": False}),
        ([(1.0, 1.0), (math.nan, 0.5), (math.inf, 0.4), (-1.0, 0.3), (1.0, -0.5)], {}),
        ([(1.0, 1.0), (None, 0.5), (1.0, math.nan)], {"noise": 2.0}),
    ],
    ids=["both fall", "neither falls", "small batches", "warm-up", "no logarithm", "gaps"],
)
def test_it_leaves_other_runs_alone(pairs, options):
    assert set(ceilings(pairs, **options)) == {math.inf}


def test_it_brakes_twice_at_most():
    validation, level, levels = Validation(), 1.0, []
    for i in range(6):
        validation.observe(1 + i / 100)
        validation.update([0.5**i] * 20, level, True)
        levels.append(level := min(level, validation.ceiling))
    assert levels == pytest.approx([1, 1 / BRAKE] + [BRAKE**-MOST_BRAKES] * 4)


def test_a_clear_rise_of_the_training_loss_lifts_the_ceiling():
    pairs = [(1.0, 1.0), (1.01, 0.5), (1.02, 0.55), (1.5, 1.5), (1.6, 1.4)]
    assert ceilings(pairs) == [math.inf, 1 / BRAKE, 1 / BRAKE, math.inf, math.inf]


@functools.cache
def clothes():
    splits = load_splits("fashion-mini")
    parts = (splits.train.x[:200], splits.train.y[:200]), (splits.val.x, splits.val.y)
    return [(F.avg_pool2d(torch.tensor(x) / 255, 2), torch.tensor(y).long()) for x, y in parts]


def on_little_data(seed, rate=None, **options):
    torch.manual_seed(seed)
    (x, y), (val_x, val_y) = clothes()
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(param_groups(model), fused=True)
    pilot = None if rate else PilotLR(optimizer, STEPS, **options)
    for step in range(STEPS):
        for group in optimizer.param_groups if rate else ():
            group["lr"] = rate * warmup_and_decay(step, STEPS)
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x[rows]), y[rows])).backward()
        optimizer.step()
        if pilot and step % 20 == 19:
            pilot.observe_validation(F.cross_entropy(model(val_x), val_y))
        if pilot:
            pilot.step(loss)
    return F.cross_entropy(model(val_x), val_y).item()


def test_with_a_validation_loss_a_hundred_passes_end_near_the_sweep():
    def mean(**how):
        return statistics.fmean(on_little_data(seed, **how) for seed in range(2))

    best = swept("a hundred passes", (3e-4, 1e-3, 3e-3, 1e-2), lambda rate: mean(rate=rate))
    assert mean() < 1.03 * best < mean(back_off=False)


class Stalled(Run):
    def report(self, loss):
        self.scheduler.observe_validation(1.0 - self.taken * 1e-6)
        self.scheduler.step(loss)


def has_braked(run):
    return any("ceiling" in entry for entry in run.entries())


def test_a_braked_run_resumes_and_replays():
    whole = Stalled(steps=200).run(200)
    first = next(entry["step"] for entry in whole.entries() if "ceiling" in entry)
    assert whole.entries()[-1]["level"] <= whole.entries()[-1]["ceiling"] * 1.001
    for stop in (first - 3, first + 3):
        resumed = Stalled(steps=200).resume(Stalled(steps=200).run(stop))
        assert resumed.run(200 - stop).rates == whole.rates
    plain = Stalled(steps=200, groups=nn.Module.parameters).run(200)
    assert has_braked(plain)
    assert_replays(plain)


def test_a_validation_loss_that_is_only_repeated_does_not_brake():
    class Repeating(Run):
        def report(self, loss):
            self.scheduler.observe_validation(1.0)
            self.scheduler.step(loss)

    assert not has_braked(Repeating(steps=200).run(200))


@pytest.mark.parametrize(
    "options", [{"checkpoint": checkpoint.shipped_for("level")}, {"back_off": False}]
)
def test_a_controller_of_the_level_and_a_run_without_back_off_never_brake(options):
    assert not has_braked(Stalled(steps=200, **options).run(200))


class Switching(Stalled):
    """From half-time the targets have the other sign, and it is no longer validated."""

    def loss(self):
        x, y = batch(self.taken)
        return F.mse_loss(self.model(x), y if self.taken < 200 else -y)

    def report(self, loss):
        super().report(loss) if self.taken < 200 else self.scheduler.step(loss)


def test_a_changed_job_is_learned_after_a_brake():
    run = Switching(steps=400).run(200)
    ceiling = run.entries()[-1]["ceiling"]
    later = [entry for entry in run.run(200).entries() if entry["step"] > 200]
    assert not any("ceiling" in entry for entry in later)
    assert later[-1]["level"] > 2 * ceiling
    assert not run.entries("back-off")


def test_a_run_that_has_been_all_but_stopped_says_so_once():
    with pytest.warns(UserWarning, match="all but stopped.*maximize=True") as caught:
        run = Stalled(steps=400).run(400)
    assert len(caught) == 1
    assert "overfitting" in repr(run.scheduler)


@pytest.mark.parametrize("maximize", [True, False])
def test_an_accuracy_that_improves_holds_nothing_back_if_it_is_maximized(maximize):
    class Accurate(Run):
        def report(self, loss):
            self.scheduler.observe_validation(0.9 + self.taken / 2000, maximize=maximize)
            self.scheduler.step(loss)

    run = Accurate(steps=100).run(100)
    assert ("worsening validation" in repr(run.scheduler)) != maximize
    assert run.entries()[-1]["val_loss"] > 0.9
    if maximize:
        assert run.rates == Run(steps=100).run(100).rates


@pytest.mark.parametrize("first_size", [1.0, 0.01])
def test_a_steered_weight_decay_never_stops_a_linear_fit(first_size):
    """Fifty passes over a line whose weights are far larger than the first ones."""
    torch.manual_seed(0)
    model, x = nn.Linear(8, 1), torch.randn(256, 8)
    model.weight.data *= first_size
    y = x @ (3 * torch.randn(8, 1)) + 0.1 * torch.randn(256, 1)
    optimizer = torch.optim.AdamW(param_groups(model))
    scheduler = PilotLR(optimizer, 400, steps_per_epoch=8, weight_decay=True)
    for rows in torch.cat([torch.randperm(256) for _ in range(50)]).split(32):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x[rows]), y[rows])).backward()
        optimizer.step()
        scheduler.step(loss)
    assert F.mse_loss(model(x), y) < 1.15 * 0.1**2


def test_a_maximized_correlation_that_crosses_zero_is_no_overfitting():
    validation = Validation()
    for i, correlation in enumerate((-0.05, 0.3, 0.6, 0.9)):
        validation.observe(-correlation)
        validation.update([0.5**i] * 20, 1.0, True)
    assert validation.ceiling == math.inf
