import copy

import numpy as np
import pytest
import torch
from torch import nn

from lrpilot.control.stats import RunningStats
from shared_optim import SharedAdam, SharedRMSprop
from utils import ensure_shared_grads


@pytest.mark.parametrize("set_to_none", [True, False])
def test_every_gradient_arrives(set_to_none):
    local, shared = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False).share_memory()
    arrived = []
    for gradient in (1.0, -2.0, 3.0):
        local.zero_grad(set_to_none)
        (gradient * local.weight).sum().backward()
        shared.zero_grad(set_to_none)
        ensure_shared_grads(local, shared)
        arrived.append(shared.weight.grad.item())
    assert arrived == [1, -2, 3]


@pytest.mark.parametrize(
    ("ours", "stock", "options"),
    [
        (SharedAdam, torch.optim.Adam, {}),
        (SharedAdam, torch.optim.Adam, {"fused": True, "amsgrad": True}),
        (
            SharedAdam,
            torch.optim.Adam,
            {"amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
        ),
        (SharedRMSprop, torch.optim.RMSprop, {}),
        (SharedRMSprop, torch.optim.RMSprop, {"momentum": 0.9, "centered": True}),
    ],
)
def test_equal_to_torch_over_100_steps(ours, stock, options):
    models = [model := nn.Linear(5, 3), copy.deepcopy(model)]
    optimizers = [
        kind(m.parameters(), lr=0.01, **options)
        for kind, m in zip((ours, stock), models, strict=True)
    ]
    for step, x in enumerate(torch.randn(100, 4, 5)):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step % 7)
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    assert torch.equal(models[0].weight, models[1].weight)


def work(writer, model, optimizer, stats, turn, values):
    with turn:  # steps are lock-free in the trainer; here they take turns, to be counted exactly
        for _ in range(5):
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
    for row in values[writer]:
        stats.update(writer, row[None])


def test_state_and_statistics_are_shared_between_processes_after_a_resume():
    model, stats = nn.Linear(2, 2, bias=False).share_memory(), RunningStats(3, 2).share_memory()
    twin = copy.deepcopy(model)
    stock = torch.optim.Adam(twin.parameters())
    twin.weight.grad = torch.ones(2, 2)
    stock.step()
    model.load_state_dict(twin.state_dict())
    optimizer = SharedAdam(model.parameters())
    optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    values = np.random.default_rng(0).normal(1e4, 0.1, (2, 500, 3))

    turn = torch.multiprocessing.get_context("spawn").Lock()
    torch.multiprocessing.spawn(work, (model, optimizer, stats, turn, values), nprocs=2)
    for _ in range(10):
        stock.step()
    assert optimizer.state[model.weight]["step"] == 11
    torch.testing.assert_close(optimizer.state[model.weight], stock.state[twin.weight])
    torch.testing.assert_close(model.weight, twin.weight)
    np.testing.assert_allclose(stats.moments(), [values.mean((0, 1)), values.std((0, 1))])
