"""The features that tell kinds of run apart, as `PilotLR` sees them, and the bound on the level."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lrpilot import PilotLR
from lrpilot.control.controls import ACTIONS
from lrpilot.control.guards import BlowUpAlarm, Signals
from lrpilot.control.rules import ALL_FEATURES


class Scripted(PilotLR):
    """Always changes the level by `climb`, and keeps its last observation."""

    climb = 0.0

    def _first_decision(self):
        self._controller.choose = self._choose
        super()._first_decision()

    def _choose(self, observation):
        self.seen = dict(zip(ALL_FEATURES, observation, strict=True))
        return [self.climb] + [0.0] * (len(ACTIONS) - 1)


def watched(weight, gradient=torch.randn_like, kind=torch.optim.Adam, after=None, climb=0.0):
    weight = nn.Parameter(weight)
    scheduler = Scripted(optimizer := kind([weight]), 120)
    scheduler.climb = climb
    for step in range(120):
        weight.grad = gradient(weight)
        optimizer.step()
        if after:
            after(step, weight.data, scheduler)
        scheduler.step(1.0)
    return scheduler


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return 0.02 * torch.randn(100, 40)


def test_heavy_tails_and_a_start_at_zero_are_seen(weight):
    fresh, heavy, zero = (
        watched(start).seen
        for start in (weight, weight * torch.randn_like(weight).exp(), 0 * weight)
    )
    assert abs(fresh["weight_tails"]) < 0.4 < 1.5 < heavy["weight_tails"]
    assert (fresh["zero_start_share"], zero["zero_start_share"]) == (0, 2)


def test_noisy_gradients_disagree_and_exact_ones_agree(weight):
    assert abs(watched(weight).seen["gradient_agreement"]) < 0.6
    assert watched(weight, torch.ones_like).seen["gradient_agreement"] == pytest.approx(
        math.asinh(5)
    )


def test_rows_that_get_no_gradient_or_are_put_back_are_seen(weight):
    def put_back(step, data, scheduler):
        data[:50] = kept[:50]

    kept, half = weight.clone(), (torch.arange(100) < 50)[:, None]
    rare = watched(weight.clone(), lambda w: half * torch.randn_like(w)).seen
    masked = watched(weight, after=put_back).seen
    shares = [seen[name] for seen in (rare, masked) for name in ("touched_share", "lasting_share")]
    np.testing.assert_allclose(shares, [-1, 0, 0, -1], atol=0.2)


def test_a_validation_loss_is_read_in_any_unit(weight):
    def seen(unit):
        def validate(step, data, scheduler):
            scheduler.observe_validation(unit * (1.0 if step < 60 else 1.2))

        seen = watched(weight.clone(), after=validate).seen
        return [seen[name] for name in ALL_FEATURES if "validation" in name]

    rise = math.log(1.2)
    for unit in (1, 300):
        np.testing.assert_allclose(seen(unit), [1, *np.arcsinh([rise / 0.05, rise / 0.3])], 1e-4)
    assert not watched(weight).seen["has_validation"]


@pytest.mark.filterwarnings("ignore:lrpilot sees weights")
@pytest.mark.parametrize("scale", [1e-2, 1, 1e2])
def test_the_level_stops_where_one_step_would_replace_half_the_weights(weight, scale):
    """The loss is so large that the predicted drop sees no danger."""
    layers = [nn.Parameter(scale * weight) for _ in range(2)]
    scheduler = Scripted(optimizer := torch.optim.Adam(layers), 120)
    scheduler.climb = 1.0
    for _ in range(120):
        for layer in layers:
            layer.data, layer.grad = scale * weight, torch.ones_like(weight)
        optimizer.step()
        scheduler.step(1e9)
    assert scheduler.history[-1]["level"] == pytest.approx(0.5 * 0.02 * scale, rel=0.15)
    assert scheduler.history[-1]["guards"] == "step bound"


def test_the_alarm_ignores_the_losses_of_single_examples_and_not_a_blow_up():
    losses = np.exp(1.2 * np.random.default_rng(0).standard_normal(1500)).tolist()
    blind, alarm = BlowUpAlarm(), BlowUpAlarm()
    assert sum(blind.rings(Signals(loss)) for loss in losses) > 1
    assert not any(alarm.rings(Signals(loss, slope=loss / 100)) for loss in losses)
    assert [alarm.rings(Signals(1e3, slope=1e2)) for _ in range(4)] == [False, True, False, False]
    assert [alarm.rings(Signals(1e6, slope=1e5)) for _ in range(2)] == [False, True]
    assert not any(alarm.rings(Signals(math.nan, slope=math.nan)) for _ in range(20))
