"""Pilot's step: its direction, what that costs, the decay, and the constants."""

from functools import partial

import pytest
import torch
from pilot_runs import Run, assert_same, pretrained, weights_of
from scheduler_runs import Run as Scheduled
from scheduler_runs import network
from torch import nn
from torch.utils._pytree import tree_leaves

from lrpilot import Pilot
from lrpilot.errors import UserError
from lrpilot.optim import budget, setup, whitening
from lrpilot.pilot import unsteered


def evened(matrix, rank):
    """Shrink the `rank` strongest directions among its columns to the weakest of them."""
    variances, vectors = torch.linalg.eigh(matrix @ matrix.T)
    factors = (variances[-max(rank, 1)] / variances.clamp(min=1e-30)).clamp(max=1).sqrt()
    return vectors @ factors.diag() @ vectors.T @ matrix


@pytest.mark.parametrize("ranks", [(4, 6), (6, 0), (0, 3), (0, 0)])
def test_the_whitening_settles_on_the_eigenvectors(ranks, monkeypatch):
    monkeypatch.setattr(whitening, "_KEPT", 1e-9)
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(n, 10).double()).Q for n in (10, 14))
    gradient = left @ (0.6 ** torch.arange(10.0)).double().diag() @ right.T
    blanks = [rank and setup._blank(n, rank) for n, rank in zip((10, 14), ranks, strict=True)]
    sides = setup.own_part(blanks, gradient)
    for _ in range(300):
        direction = gradient[None].clone()
        pairs = ([(side, direction)] if side else [] for side in sides)
        whitening.whiten(*pairs, None, sketching=True)
        whitening.refresh((side, None) for side in sides if side)
    expected = evened(evened(gradient, ranks[0]).T, ranks[1]).T
    torch.testing.assert_close(direction[0], expected, rtol=0, atol=1e-4)


def test_ranks_go_by_the_counted_work_and_the_room():
    def ranks(uses, table=False, weights=1e9):
        return budget.choose_ranks([budget.Matrix(1024, 1024, uses, table)], weights, False)[0]

    assert [ranks(uses) for uses in (8, 1024, 8192)] == [(0, 0), (24, 24), (128, 128)]
    assert ranks(8192, table=True) == (0, 128)
    assert ranks(8192, weights=200_000) == (32, 32)


def test_a_layers_uses_are_counted_until_the_first_step():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    optimizer = Pilot(model, 10)
    (loss := model(torch.randn(5, 1, 8, 8)).square().mean()).backward()
    optimizer.step(loss=loss)
    assert (optimizer._run.uses["0"], optimizer._run.uses["2"]) == (5 * 6 * 6, 5)
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize("trained", [False, True])
def test_the_state_is_at_most_twice_that_of_adamw(trained):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 512))
    model[1].weight.data += 0.1 * trained
    optimizer = unsteered(model)
    model(torch.randn(4096, 512)).square().mean().backward()
    optimizer.step()
    assert optimizer._run.pretrained == trained
    assert all(optimizer._run.whiteners[1])
    sides = [s[:3] for each in optimizer._run.whiteners.values() for s in each if s]
    size = sum(x.nbytes for x in tree_leaves([*optimizer.state.values(), sides]))
    assert 1.5 < size / (2 * sum(weight.nbytes for weight in model.parameters())) <= 2


def pull_of_decay(build, decay):
    """By name: what a decay adds to a step of weights that have moved, and that step itself."""

    def second_step(decay):
        optimizer = unsteered(model := build())
        for step in range(2):
            for weight in model.parameters():
                weight.data += step
                weight.grad = torch.ones_like(weight)
            before = weights_of(model)
            for group in optimizer.param_groups:
                group.update(lr=0.1 * step, weight_decay=decay)
            optimizer.step()
        return {name: weight.detach() - before[name] for name, weight in model.named_parameters()}

    plain, decayed = second_step(0.0), second_step(decay)
    return {name: decayed[name] - plain[name] for name in plain}, plain


@pytest.mark.parametrize(("build", "toward_start"), [(network, False), (pretrained, True)])
def test_the_decay_pulls_toward_zero_or_the_start(build, toward_start):
    first, (pulls, _) = build()[2].weight.detach(), pull_of_decay(build, 0.05)
    target = first.bfloat16().float() * toward_start
    torch.testing.assert_close(pulls["2.weight"], 0.005 * (target - first - 1))


def test_the_decay_is_at_most_half_a_step():
    pulls, steps = pull_of_decay(network, 1e4)
    half = steps["2.weight"].abs().mean().item() / 2
    assert pulls["2.weight"].abs().max().item() == pytest.approx(half, rel=1e-3)


def test_only_the_matrices_of_layers_decay():
    def with_points():
        model = network()
        model.positions, model.colours = (nn.Parameter(torch.rand(40, n)) for n in (2, 3))
        return model

    pulls, _ = pull_of_decay(with_points, 0.05)
    assert [name for name in pulls if pulls[name].any()] == ["0.weight", "2.weight", "4.weight"]


def test_weights_that_are_loaded_after_the_set_up_count_as_the_first():
    late = Run()
    late.model.load_state_dict(pretrained().state_dict())
    assert_same(late.run().model, Run(pretrained()).run().model)


def decay_of(optimizer):
    return {group["role"]: group["weight_decay"] for group in optimizer.param_groups}


def test_data_that_is_repeated_more_gets_more_decay():
    assert not any(decay_of(Pilot(network(), 100, 5)).values())
    runs = (Run(steps=100, steps_per_epoch=size).run(60) for size in (None, 100, 50, 5))
    untold, once, twice, often = (decay_of(run.optimizer) for run in runs)
    assert often["input"] > 3 * twice["input"] > once["input"] == untold["input"] == 0
    assert often["bias"] == often["gain"] == 0


def test_the_scheduler_sets_adamws_decay_if_it_is_asked_to():
    def decay(model, kind=torch.optim.AdamW, **options):
        run = Scheduled(partial(kind, weight_decay=0.123), 100, model, **options)
        return decay_of(run.run(60).optimizer)

    once, twice, often = (
        decay(network(), steps_per_epoch=n, weight_decay=True) for n in (100, 50, 5)
    )
    assert often["input"] > twice["input"] > once["input"] == 0  # the first is at its cap
    assert often["bias"] == decay(network(), steps_per_epoch=20)["input"] == 0.123
    assert decay(pretrained(), steps_per_epoch=20, weight_decay=True)["input"] == 0.123
    with pytest.raises(UserError, match="Use AdamW"):
        decay(network(), torch.optim.Adam, weight_decay=True)
    with pytest.raises(UserError, match="steps_per_epoch is 0"):
        decay(network(), steps_per_epoch=0)


def test_starting_over_equals_being_built_so(all_controls):
    late = Run(steps=None, checkpoint=all_controls)
    late.optimizer.start_over(20, 4)
    built = Run(steps=20, steps_per_epoch=4, checkpoint=all_controls)
    assert_same(late.run().model, built.run().model)
    assert late.optimizer.history == built.optimizer.history
    with pytest.raises(UserError, match="replan"):
        late.optimizer.start_over(30)


def test_a_constant_in_raw_units_travels_as_far_as_it_must():
    model = network()
    model.offset = nn.Parameter(torch.zeros(()))
    model.register_forward_hook(lambda model, x, y: y.tanh() + model.offset - 300)
    Run(model, 200).run()
    assert model.offset.item() == pytest.approx(300, rel=0.1)


def test_a_spike_is_cut_and_a_nan_is_not_remembered():
    def clipped(size):
        optimizer = unsteered(network())
        optimizer._run.most_norm = torch.tensor(4.0)
        optimizer._model[0].bias.grad = torch.full((15,), size / 15**0.5)
        factor = optimizer._clip_spike([optimizer._works()])
        return [factor.item(), optimizer._run.most_norm.item() / 4]

    assert clipped(2.0) == pytest.approx([1, 1.1])
    assert clipped(400.0) == pytest.approx([0.01, 1.3])
    assert clipped(torch.nan) == clipped(torch.inf) == [0, 1]
