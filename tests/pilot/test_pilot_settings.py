"""The user overrules Pilot, by its options or by hand."""

import copy

import pytest
import torch
from pilot_runs import Run, assert_same, pretrained, weights_of
from scheduler_runs import network

from lrpilot.errors import UserError


@pytest.mark.parametrize("build", [network, pretrained])
@pytest.mark.parametrize("decay", [0, 0.3])
def test_a_given_weight_decay_is_adamws_and_stays(decay, build):
    run, twin = (Run(build(), 40, steps_per_epoch=3, weight_decay=decay).run(20) for _ in "ab")
    assert {group["weight_decay"] for group in run.optimizer.param_groups} == {decay}
    assert f"weight decay: {decay} as given" in repr(run.optimizer)
    shrunk = []
    for group, other in zip(run.optimizer.param_groups, twin.optimizer.param_groups, strict=True):
        shrunk += [-group["lr"] * decay * weight.detach() for weight in group["params"]]
        other["weight_decay"] = 0.0
    ours, theirs = ([e.weight for e in each.run(1).optimizer._entries()] for each in (run, twin))
    pulls = [one.detach() - other.detach() for one, other in zip(ours, theirs, strict=True)]
    torch.testing.assert_close(pulls, shrunk, rtol=0, atol=1e-6)


def test_lr_scale_is_a_factor_on_the_steps_of_those_that_match():
    def first_step(**options):
        run = Run(**options).run(1)
        return {name: weight.grad for name, weight in run.model.named_parameters()}

    plain, scaled = first_step(), first_step(lr_scale={"0.*": 0.1, "4": 2, "4.bias": 0})
    factors = {"0.weight": 0.1, "0.bias": 0.1, "4.weight": 2, "4.bias": 0}
    expected = {name: factors.get(name, 1) * step for name, step in plain.items()}
    torch.testing.assert_close(scaled, expected, rtol=1e-4, atol=0)


def test_lr_scale_lasts_and_max_lr_still_caps_it():
    run, first = Run(lr_scale={"0": 0, "4": 50}, max_lr=0.01).run(), weights_of(network())
    assert torch.equal(run.model[0].weight, first["0.weight"])
    assert max(row["lr_output"] for row in run.optimizer.history) == 0.01


def same(run):
    return run


def resumed(run):
    return Run(steps=40).resume(run)


@pytest.mark.parametrize("after", [same, copy.deepcopy, resumed])
@pytest.mark.parametrize("before", [same, copy.deepcopy, resumed])
@pytest.mark.parametrize(
    ("key", "value"), [("weight_decay", 0.0), ("weight_decay", 0.05), ("betas", (0.5, 0.99))]
)
def test_a_setting_by_hand_stays(key, value, before, after):
    run = before(Run(steps=40, steps_per_epoch=3).run(1))
    run.optimizer.param_groups[0][key] = value
    first, second, *_ = after(run).run(9).optimizer.param_groups
    assert first[key] == value != second[key]


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("rate", [0, 1e-4])
def test_a_rate_by_hand_is_refused_before_any_weight_moves(rate, steps):
    run = Run().run(steps) if steps else Run()
    before, run.optimizer.param_groups[0]["lr"] = weights_of(run.model), rate
    with pytest.raises(UserError, match=r"pass max_lr.*lr_scale="):
        run.run(1)
    assert_same(run.model, before)


def test_a_rate_of_0_for_all_groups_moves_no_weight_and_is_not_silent():
    run = Run().run(5)
    before = weights_of(run.model)
    for group in run.optimizer.param_groups:
        group["lr"] = 0
    with pytest.raises(UserError, match=r"pass max_lr.*lr_scale="):
        run.run(3)
    assert_same(run.model, before)
