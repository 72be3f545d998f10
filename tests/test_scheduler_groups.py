"""Groups that come late, and groups whose rates and momenta are tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from scheduler_runs import Run, assert_close
from torch import nn, optim

from lrpilot import param_groups
from lrpilot.errors import UserError
from lrpilot.watch.describe import describe
from lrpilot.watch.traits import momentum_of

pytestmark = pytest.mark.filterwarnings("error:.*pilot")
SGD = partial(optim.SGD, lr=0.1, momentum=0.9)


def add(run, **settings):
    run.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 3))], **settings})
    return run.optimizer.param_groups[-1]


def with_tensors(groups):
    return optim.AdamW(groups, torch.tensor(1e-3), (torch.tensor(0.9), torch.tensor(0.999)))


@pytest.mark.parametrize(
    ("options", "step", "leader", "share"),
    [
        ({}, 2, 0, 0.1),
        ({}, 20, 3, 1 / 2.6),
        ({}, 20, 0, 0.9**7),
        ({}, 20, 0, 3.0),
        ({"make": SGD, "groups": nn.Module.parameters}, 20, 0, 1.0),
        ({"make": with_tensors}, 20, 0, 0.1),
        ({"max_lr": 1e-4}, 12, 0, 0.1),
    ],
)
def test_a_group_added_at_a_share_of_a_current_rate_keeps_that_share(options, step, leader, share):
    run = Run(steps=40, **options).run(step)
    add(run, lr=run.optimizer.param_groups[leader]["lr"] * share)
    add(resumed := Run(steps=40, **options))
    resumed.resume(run)
    rates = np.array(run.run(40 - step).rates[step:])
    assert_close(rates[:, -1], share * rates[:, leader], 1e-6)
    assert resumed.run(40 - step).rates == run.rates


@pytest.mark.parametrize("make", [optim.AdamW, with_tensors])
def test_a_plain_number_is_read_against_the_rates_that_the_optimizer_was_built_with(make):
    run = Run(make, groups=nn.Module.parameters).run(1)
    for settings in ({}, {"lr": 1e-4}, {"lr": 1e-3 / 3}, {"lr": 1e-3 * 0.9**7}):
        add(run, **settings)
    for first, *late in run.run(10).rates[3:]:
        assert_close(np.array(late) / first, [1, 0.1, 1 / 3, 0.9**7], 1e-6)


def test_a_group_that_began_at_zero_can_be_thawed_and_a_late_one_ramped():
    def groups(model):
        return [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[4].parameters()}]

    run = Run(groups=groups).run(10)
    add(run)
    thawed, head, late = run.optimizer.param_groups
    for share in (0.1, 0.2, 1.0):
        thawed["lr"], late["lr"] = share * head["lr"], share * head["lr"] / 2
        first, second, third = run.run(5).rates[-1]
        assert_close([first, third], [share * second, share * second / 2], 1e-9)


def test_a_late_group_may_be_ramped_at_every_step():
    run = Run().run(10)
    late, first = add(run), run.optimizer.param_groups[0]
    for share in (0.1, 0.2, 0.3, 0.4, 0.5):
        late["lr"] = share * first["lr"]
        run.run(1)
        assert late["lr"] == pytest.approx(share * first["lr"])


def test_tensors_that_the_groups_share_give_what_floats_give():
    floats, tensors = Run(optim.AdamW).run(20), Run(with_tensors).run(10)
    tensors = Run(with_tensors).resume(tensors).run(10)
    assert_close(tensors.rates, floats.rates, 1e-2)
    for run in (floats, tensors):
        add(run)
    momenta = [
        list(map(momentum_of, run.run(2).optimizer.param_groups)) for run in (floats, tensors)
    ]
    assert_close(*momenta)
    assert len(set(momenta[1])) == 1
    assert momenta[1][0] != pytest.approx(0.9)


def test_two_optimizers_may_be_given_one_tensor():
    make = partial(optim.Adam, lr=(rate := torch.tensor(1e-3)))
    first = Run(make).run(5)
    assert first.optimizer.param_groups[0]["lr"] is rate
    Run(make).run(9)
    assert float(rate) == pytest.approx(first.scheduler.get_last_lr()[0])


def test_a_late_group_keeps_a_momentum_of_its_own():
    run = Run(SGD).run(10)
    first = run.optimizer.param_groups[0]
    late = [add(run, momentum=0), add(run, momentum=0.5), add(run)]
    late.append(add(run, momentum=first["momentum"]))
    run.run(10)
    assert first["momentum"] != 0.9
    assert [group["momentum"] for group in late] == [0, 0.5, first["momentum"], first["momentum"]]


def test_a_rate_that_is_set_once_by_hand_is_refused():
    run = Run().run(10)
    run.optimizer.param_groups[1]["lr"] *= 0.5
    with pytest.raises(UserError, match=r"Something besides lrpilot.*pass max_lr"):
        run.run(1)


@pytest.mark.parametrize("decay", [0.0, 0.3])
@pytest.mark.parametrize("step", [0, 10])
def test_a_weight_decay_or_a_momentum_that_is_set_by_hand_stays(decay, step):
    options = {"make": optim.AdamW, "weight_decay": True, "steps_per_epoch": 4}
    run = Run(**options).run(step)
    first, second, *_ = run.optimizer.param_groups
    first["weight_decay"], second["betas"] = decay, (0.5, 0.999)
    for each in (run.run(10), Run(**options).resume(run)):
        first, second, *_ = each.run(30).optimizer.param_groups
        steered = each.scheduler._controller.controls()
        assert first["weight_decay"] == decay != second["weight_decay"] == steered.weight_decay
        assert momentum_of(second) == 0.5 != momentum_of(first) == steered.momentum
        assert f"{decay:g} as given" in repr(each.scheduler)


class PackedRMSprop(optim.Optimizer):
    """As in bitsandbytes, its first beta is the memory of the squared gradient."""

    def __init__(self, params, lr=1e-2, alpha=0.99, eps=1e-8, momentum=0):
        super().__init__(params, {"lr": lr, "betas": (alpha, momentum), "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                square = self.state[p].setdefault("square", torch.zeros_like(p))
                square.lerp_(p.grad**2, 1 - group["betas"][0])
                p -= group["lr"] * p.grad / (square.sqrt() + group["eps"])


def test_a_first_beta_that_is_no_momentum_is_left_alone(monkeypatch):
    run = Run(PackedRMSprop).run(10)
    assert {group["betas"] for group in run.optimizer.param_groups} == {(0.99, 0)}
    for kind in (optim.NAdam, optim.RAdam, optim.Adamax, optim.AdamW):
        assert describe(kind(param_groups(run.model))).momentum == 0.9
    monkeypatch.setattr(PackedRMSprop, "step", lambda self: 1 / 0)  # it needs a GPU
    assert describe(PackedRMSprop(param_groups(run.model))).momentum is None
