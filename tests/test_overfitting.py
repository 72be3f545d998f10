"""A validation loss that the training loss leaves behind lowers the level."""

import functools
import math
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scheduler_runs import Run, assert_close, through_a_file
from torch import nn

from lrpilot import PilotLR, checkpoint, param_groups
from lrpilot.control.overfitting import OverfitBrake
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.control.stored import rates_of
from lrpilot.control.validation import BRAKE
from lrpilot.data import load_splits

STEPS = 320


def ceilings(pairs, noise=0.0, past_warmup=True):
    """After each (validation loss, training loss), at a level of 1."""
    brake, rng, found = OverfitBrake(), np.random.default_rng(0), []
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


@functools.cache
def clothes():
    splits = load_splits("fashion-mini")
    parts = (splits.train.x[:400], splits.train.y[:400]), (splits.val.x, splits.val.y)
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


def test_with_a_validation_loss_fifty_passes_end_near_the_sweep():
    def mean(**how):
        return statistics.fmean(on_little_data(seed, **how) for seed in range(2))

    best = min(mean(rate=rate) for rate in (1e-3, 3e-3, 1e-2))
    assert mean() < min(1.03 * best, mean(back_off=False))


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
    assert_close(rates_of(plain.scheduler.state_dict()), [rates[0] for rates in plain.rates])


def test_a_validation_loss_that_is_only_repeated_does_not_brake():
    class Repeating(Run):
        def report(self, loss):
            self.scheduler.observe_validation(1.0)
            self.scheduler.step(loss)

    assert not has_braked(Repeating(steps=200).run(200))


def test_a_controller_of_the_level_and_a_state_without_a_brake_keep_their_behaviour():
    assert not has_braked(Stalled(steps=200, checkpoint=checkpoint.shipped_for("level")).run(200))
    run = Stalled(steps=200).run(5)
    state = through_a_file(run.scheduler.state_dict())
    del state["run"][0]["brake"]
    run.scheduler.load_state_dict(state)
    assert not has_braked(run.run(195))
