"""PilotLR measures the optimizer's steps: it bounds them, and blames only them for a blow-up."""

import math
from functools import partial

import pytest
import torch
from scheduler_runs import Run, Stumbling, assert_replays
from torch import nn, optim

pytestmark = pytest.mark.filterwarnings("error:.*pilot")


class Spiking(Run):
    """SGD meets one batch whose loss, and so its gradient, is `spike` times the usual."""

    def __init__(self, way, spike):
        super().__init__(partial(optim.SGD, fused="fused" in way), groups=nn.Module.parameters)
        self.way, self.spike = way, spike
        self.scaler = torch.amp.GradScaler("cpu", enabled="scaled" in way)

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.loss() * (self.spike if self.taken == 30 else 1)
        self.scaler.scale(loss).backward()
        self.gradient = torch.cat([w.grad.flatten() for w in self.model.parameters()])
        self.gradient /= self.scaler.get_scale()
        if "clipped" in self.way:  # by a fixed factor, which a clipping norm is to usual batches
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.gradient.norm() / 50)
        return loss

    def optimize(self):
        if "closure" in self.way:
            return self.optimizer.step(self.backward)
        loss = self.backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


@pytest.mark.parametrize(
    "way", ["plain", "scaled", "scaled, fused", "closure", "clipped", "scaled, fused, clipped"]
)
@pytest.mark.parametrize("spike", [1, 1000])
def test_a_step_of_sgd_that_is_too_long_is_shortened_before_it_is_taken(way, spike):
    run = Spiking(way, spike).run(30)
    clipping, band = 50 if "clipped" in way else 1, run.scheduler._controller.band
    assert band.clipping == pytest.approx(clipping, rel=1e-3)
    usual_loss, rate = band.loss, run.optimizer.param_groups[0]["lr"]
    before = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    step = nn.utils.parameters_to_vector(run.run(1).model.parameters()).detach() - before
    if spike == 1:
        torch.testing.assert_close(step, -rate * run.gradient / clipping, rtol=1e-3, atol=1e-6)
    else:  # it would remove twice the usual loss, which is where plain SGD stops gaining
        assert float(-run.gradient @ step) == pytest.approx(2 * usual_loss, rel=1e-2)
        assert torch.cosine_similarity(-step, run.gradient, 0) > 0.999


def test_another_optimizers_level_is_cut_by_its_last_steps_between_decisions():
    usual = Run(steps=200).run(110)
    run = Run(partial(Stumbling, wrong_rates={101: 300.0}), steps=200, back_off=False).run(110)
    assert not any(100 < entry["step"] < 107 for entry in run.entries())
    cut = next(entry for entry in run.entries("bound") if entry["step"] > 100)
    assert (cut["step"], cut["guards"]) == (102, "long step")
    assert run.rates[:102] == usual.rates[:102]
    assert run.rates[102][0] < usual.rates[102][0] / 1.5
    assert_replays(run)


class Disturbed(Run):
    def __init__(self, how, **options):
        super().__init__(steps=200, **options)
        self.how = how

    def loss(self):
        if self.how == "new weights" and self.taken == 100:
            self.model[4].weight.data *= -10
        return super().loss() * (100 if self.how == "a larger loss" and self.taken >= 100 else 1)

    def report(self, loss):
        added = {"a constant": 50.0, "undefined losses": math.nan}.get(self.how, 0.0)
        super().report(loss + added if self.taken >= 100 else loss)


@pytest.mark.parametrize("how", ["a constant", "new weights", "undefined losses"])
def test_a_rise_that_the_steps_did_not_cause_is_no_blow_up(controller, how):
    assert not Disturbed(how, **controller).run(115).entries("back-off")


def test_a_loss_that_is_multiplied_is_no_blow_up():
    """At a high rate it would be one: Adam's steps lengthen when its gradient jumps."""
    assert not Disturbed("a larger loss", max_lr=3e-3).run(115).entries("back-off")


def test_a_rise_that_the_steps_caused_is_a_blow_up(controller):
    run = Run(partial(Stumbling, wrong_rates={100: 5.0}), steps=200, **controller).run(115)
    assert [entry["step"] for entry in run.entries("back-off")] == [103]
    assert_replays(run)
