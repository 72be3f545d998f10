"""Without a validation loss, the training loss itself shows when the data is being memorised."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scheduler_runs import through_a_file
from support import swept
from torch import nn

from lrpilot import Pilot, PilotLR, param_groups
from lrpilot.control.overfitting import Memorising
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.optim import origin

A_PASS, STEPS = 20, 300


def read(losses, window=7, a_pass=A_PASS):
    memorising = Memorising()
    for start in range(0, len(losses), window):
        part = list(losses[start : start + window])
        memorising.update(part, start + len(part), a_pass)
    return memorising


def falling(fall, seed=0, a_pass=A_PASS):
    """A smooth trend, some noise, and this fall of the log at each end of a pass."""
    steps, rng = np.arange(10 * A_PASS), np.random.default_rng(seed)
    logs = -fall * ((steps + 0.5) // a_pass) + rng.normal(0, 0.1, len(steps))
    return (1 + np.exp(-steps / 15)) * np.exp(logs)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
@pytest.mark.parametrize("a_pass", [A_PASS, 17.4])
def test_falls_give_the_loss_at_which_memorising_began(unit, a_pass):
    memorising = read(unit * falling(0.5, a_pass=a_pass), a_pass=a_pass)
    assert 0.8 < memorising.held_out / unit < 1.6
    assert memorising.excess(0.4 * memorising.held_out, 2 * unit) == pytest.approx(0.9 / 0.4)
    assert memorising.excess(memorising.held_out, 2 * unit) == 1


def test_the_windows_make_no_difference():
    assert read(falling(0.5), 1) == read(falling(0.5), 7) == read(falling(0.5), 200)


def test_a_loss_that_falls_smoothly_is_hardly_ever_taken_for_memorising():
    assert sum(bool(read(falling(0, seed)).held_out) for seed in range(100)) <= 10


def test_the_controller_is_shown_the_falls():
    shown = [read(falling(fall)).features()["pass_fall"] for fall in (0, 0.15, 0.5)]
    assert abs(shown[0]) < 0.5 < shown[1] < shown[2]


def test_hard_batches_in_a_fixed_order_are_no_memorising():
    memorising = read(falling(0) * np.tile(np.exp(np.arange(A_PASS) % 5 / 3), 10))
    assert memorising.excess(0.1, 2) == 1


@pytest.mark.parametrize("odd", [math.nan, math.inf, -1.0])
def test_losses_with_no_logarithm_are_passed_over(odd):
    assert read(np.where(np.arange(200) % 9, falling(0.5), odd)).held_out == 0


def test_data_with_little_noise_may_be_fitted_closely():
    memorising = read(falling(0.5))
    assert memorising.excess(0.1, 2) > 2
    assert memorising.excess(0.1, 200) == 1


@functools.cache
def noisy_classes():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2400, 20, generator=generator)
    logits = 2 * x[:, :4].tanh()
    return x, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


class Run:
    """On 400 examples, whose labels are partly chance."""

    def __init__(self, kind, a_pass, **options):
        torch.manual_seed(0)
        hidden = [nn.Linear(20, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()]
        self.model, self.a_pass = nn.Sequential(*hidden, nn.Linear(96, 4)), a_pass
        if kind is Pilot:
            self.optimizer = self.steered = Pilot(self.model, STEPS, a_pass, **options)
        else:
            self.optimizer = torch.optim.AdamW(param_groups(self.model), fused=True)
            self.steered = kind and kind(self.optimizer, STEPS, steps_per_epoch=a_pass, **options)

    def train(self, steps=range(STEPS), rate=None):
        x, y = noisy_classes()
        for step in steps:
            order = torch.Generator().manual_seed(step // self.a_pass)
            rows = torch.randperm(400, generator=order).chunk(self.a_pass)[step % self.a_pass]
            self.optimizer.zero_grad()
            (loss := F.cross_entropy(self.model(x[rows]), y[rows])).backward()
            for group in self.optimizer.param_groups if rate else ():
                group["lr"] = rate * warmup_and_decay(step, STEPS)
            if self.steered is not self.optimizer:
                self.optimizer.step()
            if self.steered:
                self.steered.step(loss)
        return F.cross_entropy(self.model(x[400:]), y[400:]).item()

    def guards(self):
        return ", ".join(row["guards"] for row in self.steered.history)


def test_pilot_ends_near_the_sweep_after_many_passes_over_noisy_labels():
    rates = (1e-4, 3e-4, 1e-3, 3e-3)
    best = swept("noisy labels", rates, lambda rate: Run(None, A_PASS).train(rate=rate))
    run, unguarded = Run(Pilot, A_PASS), Run(Pilot, A_PASS, back_off=False)
    assert run.train() < 1.1 * best < unguarded.train()
    assert "memorising" in run.guards()
    assert "memorising" not in unguarded.guards()


def test_the_scheduler_overfits_them_less_by_a_lower_level():
    run = Run(PilotLR, 10)
    assert run.train() < 0.9 * Run(PilotLR, 10, back_off=False).train()
    assert "memorising" in run.guards()


def test_a_classifier_on_one_batch_is_held_near_a_hundredth_of_its_first_loss():
    (x, y), losses = noisy_classes(), []
    for options in ({}, {"weight_decay": 0.0}):
        (run := Run(Pilot, 1, **options)).train()
        losses.append(F.cross_entropy(run.model(x[:400]), y[:400]).item() / math.log(4))
    assert losses[1] < 0.0075 < losses[0] < 0.02


def test_a_weight_decay_that_is_given_is_not_boosted():
    (run := Run(Pilot, A_PASS, weight_decay=0.01)).train()
    assert "memorising" not in run.guards()


@pytest.mark.parametrize("a_pass", [A_PASS, 1])
def test_a_boosted_run_resumes_exactly(a_pass):
    run, resumed = Run(Pilot, a_pass), Run(Pilot, a_pass)
    run.train(range(203))
    assert run.steered.history[-1]["decay_boost"] > 1
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    assert resumed.train(range(203, 250)) == run.train(range(203, 250))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [2, 1000])
def test_a_softmax_is_known_by_its_gradient(dtype, classes):
    torch.manual_seed(0)
    layer, x = nn.Linear(16, classes, dtype=dtype), torch.randn(32, 16, dtype=dtype)
    targets, found = F.one_hot(torch.randint(classes, (32,)), classes).to(dtype), []
    for loss in (F.cross_entropy, F.mse_loss, F.l1_loss):
        layer.zero_grad()
        loss(layer(x), targets).backward()
        found.append(origin.feeds_softmax(layer.weight))
    assert found == [True, False, False]
