"""The batched step equals its literal form, however the weights are laid out in chunks."""

import copy
import math

import pytest
import torch
from literal_step import LiteralStep, Weight
from torch import nn

from lrpilot.optim import setup, whitening
from lrpilot.pilot import unsteered


def assorted(trained=False):
    """It is never run: the gradients are drawn."""
    torch.manual_seed(0)
    layers = {
        "words": nn.Embedding(30, 12),
        "kernel": nn.Conv2d(3, 10, 3),
        "norm": nn.LayerNorm(12),
    }
    layers |= {f"layer{i}": nn.Linear(12, 20) for i in range(5)} | {"head": nn.Linear(20, 1)}
    model = nn.ModuleDict(layers)
    model.temperature = nn.Parameter(torch.tensor([2.0, 0.0]))
    model.layer1.weight.data += 0.5 * trained
    return model


def literal_twin(optimizer, model):
    """Of an optimizer that has yet to step. Only the set-up is taken from the product."""
    probe = unsteered(copy.deepcopy(model))
    for entry in probe._entries():
        entry.weight.grad = torch.ones_like(entry.weight)
    probe._works()
    run, weights = probe._run, []
    for (i, group, weight), (_, _, twin) in zip(
        optimizer._entries(), probe._entries(), strict=True
    ):
        state, sides = probe.state[twin], setup.whole_of(run.whiteners[i], twin)
        start, size = state.get("start", torch.zeros(())).double(), state.get("stride")
        size = None if size is None else size.double()
        weights.append(Weight(weight, group, sides, start, i in run.decayed, size, run.typical))
    assert sum(bool(w.left) + bool(w.right) for w in weights) > 10
    return LiteralStep(weights)


def gradient_like(weight):
    """With a strong direction, and some zeros."""
    shared = torch.linspace(-1, 2, weight.numel()).view(weight.shape) * (1 + torch.randn(()))
    masked = (shared + 0.3 * torch.randn(weight.shape)) * (torch.rand(weight.shape) > 0.1)
    return torch.empty_like(weight).copy_(masked)


def both_ways(model, steps, settings=lambda group: {}, check=lambda fast, literal: None):
    optimizer = unsteered(model)
    literal = literal_twin(optimizer, model)
    for step in range(steps):
        for i, group in enumerate(optimizer.param_groups):
            group.update(lr=1e-3 * (1 + i + step % 3), betas=(0.8 + step % 2 / 10, 0.99))
            group.update({"weight_decay": 3.0} | settings(group))
        size = {7: 100, 9: math.nan, 11: math.inf}.get(step, 1)
        gradients = [size * gradient_like(weight.source) for weight in literal.weights]
        gradients[2] = None if step % 4 == 3 else gradients[2]
        for weight, gradient in zip(literal.weights, gradients, strict=True):
            weight.source.grad = None if gradient is None else gradient.clone()
        most_drop = 0.1 if step % 5 == 2 else math.inf
        boost = optimizer._decay_boost = 4.0 if step % 3 == 1 else 1.0
        check(optimizer.descend(most_drop), literal.step(gradients, most_drop, boost))
    return optimizer, literal.weights


def same_signals(fast, literal):
    if literal is None:
        assert not fast.isfinite().any()
    else:
        torch.testing.assert_close(fast.double(), literal, rtol=1e-5, atol=1e-7)


def overruled(group):
    own = {"fixed": "weight_decay", "weight_decay": 0.3, "betas": (0.5, 0.9)}
    return own if group["role"] in ("early", "bias") else {}


@pytest.mark.parametrize(
    ("trained", "small", "layout", "steps", "settings"),
    [
        (False, 2**19, torch.contiguous_format, 230, lambda group: {}),
        (True, 0, torch.contiguous_format, 112, lambda group: {}),
        (False, 0, torch.channels_last, 25, overruled),
    ],
    ids=["one chunk", "pretrained, in chunks", "channels last, overruled"],
)
def test_it_equals_the_literal_step(trained, small, layout, steps, settings, monkeypatch):
    monkeypatch.setattr(whitening, "SMALL", small)
    model = assorted(trained).double().to(memory_format=layout)
    optimizer, weights = both_ways(model, steps, settings, same_signals)
    assert (optimizer._run.pretrained, len(optimizer._layout.chunks) > 2) == (trained, not small)
    for weight in weights:
        torch.testing.assert_close(weight.source.detach(), weight.value, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_steps_far_below_a_weights_last_bit_add_up(dtype, error):
    model = assorted(trained=True).to(dtype)
    first = {weight: weight.detach().double().clone() for weight in model.parameters()}
    optimizer, weights = both_ways(model, 60, lambda group: {"lr": 3e-5})
    wrong = moved = 0
    for weight in weights:
        exact = weight.source.double() + optimizer.state[weight.source].get("remainder", 0)
        wrong += (exact - weight.value).square().sum()
        moved += (weight.value - first[weight.source]).square().sum()
    assert (wrong / moved).sqrt() < error
