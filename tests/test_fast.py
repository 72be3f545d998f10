"""The rewrite is exact. Comparisons are in float64, where rounding cannot hide a mistake."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from lrpilot.fast import SmallMapConv, accelerate
from lrpilot.watch.probe import SampledWeights


def rewritten(model):
    return [layer for layer in model.modules() if isinstance(layer, SmallMapConv)]


def pairs(values):
    return st.tuples(values, values)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    size=pairs(st.integers(1, 8) | st.integers(1, 4)),
    kernel=pairs(st.sampled_from([1, 2, 3, 3, 3, 5])),
    stride=pairs(st.sampled_from([1, 1, 2, 3])),
    padding=pairs(st.sampled_from([0, 1, 1, 2])),
    dilation=pairs(st.sampled_from([1, 1, 1, 2])),
    bias=st.booleans(),
)
def test_any_convolution_keeps_its_outputs_and_gradients(
    size, kernel, stride, padding, dilation, bias
):
    assume(all(size[i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in range(2)))
    stock = nn.Conv2d(64, 72, kernel, stride, padding, dilation, bias=bias).double()
    x = torch.randn(3, 64, *size, dtype=torch.float64, requires_grad=True)
    fast = accelerate(copy.deepcopy(stock), x)
    results = []
    for model in (stock, fast):
        y = model(x)
        y.square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()  # the new weights show the gradient
        results.append((y, x.grad, dict(model.state_dict())))
        x.grad = None
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("side", "optimizer", "options"),
    [
        (32, torch.optim.Adam, {}),
        (28, torch.optim.Adam, {"weight_decay": 0.1}),
        (32, torch.optim.AdamW, {"weight_decay": 0.1}),
        (28, torch.optim.SGD, {"weight_decay": 0.1, "momentum": 0.9}),
    ],
)
def test_resnet18_trains_as_stock_torchvision_does(side, optimizer, options):
    torch.manual_seed(0)
    stock = torchvision.models.resnet18(num_classes=10).double()
    x, y = torch.randn(3, 8, 3, side, side, dtype=torch.float64), torch.randint(10, (3, 8))
    fast = accelerate(copy.deepcopy(stock), x[0], weight_decay=bool(options))
    assert len(rewritten(fast)) >= 14
    for model in (stock, fast):
        steps = optimizer(model.parameters(), lr=1e-3, **options)
        for inputs, targets in zip(x, y, strict=True):
            steps.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            steps.step()
    assert list(fast.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=1e-6, atol=1e-7)
    loaded = torchvision.models.resnet18(num_classes=10).double()
    loaded.load_state_dict(fast.state_dict())
    torch.testing.assert_close(loaded.eval()(x[0]), fast.eval()(x[0]))


def test_float32_other_sizes_and_autocast():
    torch.manual_seed(0)
    stock, x = torchvision.models.resnet18().eval(), torch.randn(4, 3, 32, 32)
    fast = accelerate(torchvision.models.resnet18().eval(), x)
    fast.load_state_dict(stock.state_dict())
    for inputs in (x, torch.randn(2, 3, 64, 48)):
        torch.testing.assert_close(fast(inputs), stock(inputs), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert (fast(x) - stock(x)).abs().max() < 0.05 * stock(x).abs().max()


@pytest.mark.parametrize(("side", "stride", "planned"), [(2, 1, True), (4, 2, True), (4, 1, False)])
def test_bf16_rounds_about_as_the_library_does(side, stride, planned):
    torch.manual_seed(0)
    stock, x = nn.Conv2d(64, 64, 3, stride, 1, bias=False), torch.randn(8, 64, side, side)
    fast = accelerate(copy.deepcopy(stock), x)
    assert fast.bears_half == planned

    def results(model, half):
        model, inputs = copy.deepcopy(model), x.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            y = model(inputs).float()
        y.square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return y, inputs.grad, model.state_dict()["weight"]

    runs = results(stock, False), results(stock, True), results(fast, True)
    for exact, library, ours in zip(*runs, strict=True):
        assert (ours - exact).norm() < 3 * (library - exact).norm()


class Subclassed(nn.Conv2d):
    pass


class CallsView(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x):
        return self.conv(x).view(len(x), -1)


def test_what_cannot_be_rewritten_is_left_working():
    x, tied = torch.randn(2, 64, 2, 2), [nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)]
    tied[1].weight = tied[0].weight
    for model in (
        CallsView(),
        nn.Sequential(*tied),
        Subclassed(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1, groups=2),
        nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
    ):
        expected = model(x)
        model = accelerate(model, x)
        assert not rewritten(model)
        torch.testing.assert_close(model(x), expected)


class ReadsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(2)

    def forward(self, x):
        x = self.relu(x)
        return self.pool(x).sum() + x.sum()


def test_pooling_moves_before_a_relu_that_nothing_else_reads():
    x = torch.randn(2, 3, 6, 6)
    for model, first in (
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), nn.MaxPool2d),
        (ReadsTwice(), nn.ReLU),
    ):
        expected = model(x)
        assert type(next(accelerate(model, x).children())) is first
        assert torch.equal(model(x), expected)


def test_the_scheduler_sees_the_same_network_in_both_forms():
    stock, x = torchvision.models.resnet18(), torch.randn(2, 3, 32, 32)
    fast = accelerate(torchvision.models.resnet18(), x)
    groups = [torch.optim.Adam(model.parameters()).param_groups for model in (stock, fast)]
    seen = [SampledWeights.choose(each).plan.network for each in groups]
    assert seen[0] == seen[1] == [20 / 21, math.log(21)]
