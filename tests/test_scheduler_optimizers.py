"""PilotLR on every kind of optimizer, wrapper and tensor."""

import inspect
from functools import partial

import numpy as np
import prodigyopt
import pytest
import torch
import torch.nn.functional as F
from scheduler_runs import Run, SelfSteering, assert_close, batch, network
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from lrpilot import PilotLR, param_groups
from lrpilot.errors import UserError
from lrpilot.watch.describe import describe
from lrpilot.watch.probe import Probe

pytestmark = pytest.mark.filterwarnings("error:.*pilot")

NESTEROV = partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)
KINDS = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
TESTED_APART = {"LBFGS", "Rprop", "Muon", "SparseAdam"}


def is_adaptive(optimizer):
    return describe(optimizer).adaptive


@pytest.mark.parametrize("name", [*sorted(set(KINDS) - TESTED_APART), "Nesterov"])
def test_each_optimizer_learns_with_the_same_rates_in_all_its_forms(name):
    kind = KINDS.get(name, NESTEROV)
    plain = Run(partial(kind, foreach=False), steps=100)
    first = plain.held_out()
    assert plain.run(100).held_out() < 0.5 * first
    assert is_adaptive(plain.optimizer) == (name not in ("SGD", "Nesterov", "ASGD", "Adadelta"))
    for form in {"foreach", "fused"} & set(inspect.signature(kind).parameters):
        other = Run(partial(kind, **{form: True}), steps=100).run(25)
        assert_close(other.rates, plain.rates[:25], rtol=2e-2)


def test_muon_beside_adamw(controller):
    model = network()
    groups = param_groups(model)
    hidden = [group for group in groups if group["role"] in ("input", "middle")]
    rest = [group for group in groups if group["role"] not in ("input", "middle")]
    optimizers = [optim.Muon(hidden), optim.AdamW(rest)]
    schedulers, losses = [PilotLR(each, 80, **controller) for each in optimizers], []
    for x, y in map(batch, range(80)):
        model.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step(loss)
        losses.append(loss.item())
    assert [scheduler.last_epoch for scheduler in schedulers] == [80, 80]
    assert is_adaptive(optimizers[0])
    assert np.isfinite(losses).all()
    assert controller or np.mean(losses[-10:]) < 0.3 * np.mean(losses[:10])


class Clipping(optim.SGD):
    """Its constructor takes more than its groups hold, and its step calls its parent's."""

    def __init__(self, params, limit):
        super().__init__(params, lr=0.1, momentum=0.9, nesterov=True)
        self.limit = limit

    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], self.limit)
        return super().step(closure)


class SignSGD(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for tensor in group["params"]:
                tensor.grad.sign_()
        return super().step(closure)


class Lookahead(optim.Optimizer):
    """Like the published ones, it does not call `Optimizer.__init__`."""

    def __init__(self, base):
        self.base, self.param_groups, self.count = base, base.param_groups, 0
        self.slow = {p: p.detach().clone() for g in base.param_groups for p in g["params"]}

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()
        self.count += 1
        for fast, slow in self.slow.items() if self.count % 5 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


class GroupByGroup(Run):
    """As DeepSpeed's ZeRO does, which also frees each group's gradients after its step."""

    def optimize(self):
        (loss := self.loss()).backward()
        groups = self.optimizer.param_groups
        for group in groups:
            self.optimizer.param_groups = [group]
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.optimizer.param_groups = groups
        return loss


class WithClosure(Run):
    def optimize(self):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss()).backward()
            return loss

        return (
            self.optimizer.step(closure) if self.taken % 2 else self.optimizer.step(closure=closure)
        )


class AfterAnError(Run):
    def optimize(self):
        if self.taken == 30:
            with pytest.raises(ZeroDivisionError):
                self.optimizer.step(lambda: 1 / 0)
        return super().optimize()


class Maximizing(Run):
    def loss(self):
        return -super().loss()


def test_every_way_to_take_a_step_counts_once_and_is_sampled_alike(controller):
    expected = Run(NESTEROV, **controller).run(60).rates
    overwriting = partial(NESTEROV, foreach=True)
    for run in (
        Run(overwriting, **controller),
        Run(partial(Clipping, limit=1e9), **controller),
        GroupByGroup(overwriting, **controller),
        WithClosure(overwriting, **controller),
        AfterAnError(NESTEROV, **controller),
        Maximizing(partial(NESTEROV, maximize=True), **controller),
    ):
        assert_close(run.run(60).rates, expected)
        assert run.scheduler.last_epoch == 60


def test_an_optimizer_is_judged_by_its_step_and_is_left_untouched():
    groups = partial(param_groups, network())
    adam, random_state = optim.Adam(groups()), torch.get_rng_state()
    assert is_adaptive(adam)
    assert not adam.state
    assert torch.equal(random_state, torch.get_rng_state())
    assert is_adaptive(SignSGD(groups()))
    assert not is_adaptive(Lookahead(NESTEROV(groups())))
    assert describe(NESTEROV(groups())).momentum == describe(adam).momentum == 0.9
    # It sums its momentum and yet is adaptive, so steering that would move its step size too.
    assert describe(optim.RMSprop(groups(), momentum=0.9)).momentum is None


def test_an_optimizer_may_step_its_own_scheduler():
    model, rates = network(), []
    optimizer = SelfSteering(param_groups(model), 60)
    for x, y in map(batch, range(60)):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step(loss=loss)
    assert rates == Run().run(60).rates


def test_lookahead_works():
    run = Run(lambda groups: Lookahead(optim.Adam(groups)), steps=100).run(100)
    assert run.scheduler.last_epoch == 100
    assert run.held_out() < 0.35


def test_what_cannot_be_steered_is_refused_by_name():
    def without_rate(params):
        optimizer = optim.Adafactor(params)
        optimizer.param_groups[0]["lr"] = None
        return optimizer

    for make, message in [
        (optim.LBFGS, "LBFGS finds its own step size"),
        (optim.Rprop, "Rprop finds its own step size"),
        (prodigyopt.Prodigy, "Prodigy finds its own step size"),
        (without_rate, "Adafactor has no rate.*relative_step=False"),
        (lambda params: [optim.Adam(params)], "a list.*each its own PilotLR"),
        (lambda params: optim.Adam([{"params": []}]), "holds no weights"),
    ]:
        with pytest.raises(UserError, match=message):
            Run(make, groups=nn.Module.parameters)


class Scaled(Run):
    def optimize(self):
        self.optimizer.zero_grad()
        self.scaler.scale(loss := self.loss()).backward()
        if self.taken % 4 == 1:
            self.model[0].weight.grad[0, 0] = torch.inf
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


def test_a_fused_optimizer_under_gradscaler_is_read_like_a_plain_one(controller):
    runs = [Scaled(partial(optim.Adam, fused=fused), **controller) for fused in (False, True)]
    for run in runs:
        run.scaler = torch.amp.GradScaler("cpu")
        assert run.run(40).scheduler.last_epoch == 30
    assert_close(runs[1].rates, runs[0].rates, rtol=1e-2)


def test_lazy_modules_work():
    def lazy():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(1))

    rates = Run(model=lazy(), groups=nn.Module.parameters).run(20).rates
    (built := lazy())(batch(0)[0])
    assert rates == Run(model=built, groups=nn.Module.parameters).run(20).rates


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.add(operation.__name__.partition(".")[0])
        if torch.is_tensor(result) and not result.is_sparse and not operation.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_any_layout_is_read_without_a_copy_and_without_take_which_mps_lacks():
    table = nn.Embedding(20_000, 8, sparse=True)
    kernel = nn.Parameter(torch.randn(100, 100, 4, 4).to(memory_format=torch.channels_last))
    rows = torch.randint(20_000, (5000,))
    (table(rows).square().sum() + table(rows).sum() + kernel.square().sum()).backward()
    index, tensors = torch.randint(160_000, (512,)), (table.weight, kernel)
    probe = Probe([(tensor, index) for tensor in tensors])
    with Operations() as seen:
        weights, gradients = probe.weights(), probe.gradients()
    assert seen.largest <= 512 * 8
    assert "take" not in seen.names
    assert torch.equal(weights, torch.stack([tensor.take(index) for tensor in tensors]))
    torch.testing.assert_close(
        gradients, torch.stack([tensor.grad.to_dense().take(index) for tensor in tensors])
    )


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.SGD])
def test_sparse_gradients_train(kind):
    torch.manual_seed(0)
    table, truth = nn.Embedding(50, 4, sparse=True), torch.randn(50, 4)
    optimizer = kind(table.parameters())
    scheduler, first = PilotLR(optimizer, 100), F.mse_loss(table.weight, truth).item()
    for rows in torch.randint(50, (100, 32)):
        optimizer.zero_grad()
        (loss := F.mse_loss(table(rows), truth[rows], reduction="sum")).backward()
        optimizer.step()
        scheduler.step(loss)
    assert is_adaptive(optimizer) == (kind is optim.SparseAdam)
    assert F.mse_loss(table.weight, truth) < 0.5 * first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_type_changes_nothing(controller, dtype):
    models, expected = [network(), network()], Run(**controller).run(12).rates

    class InFloat32(Run):
        def loss(self):
            x, y = batches[self.taken]
            return F.mse_loss(self.model(x), y)

    batches = list(map(batch, range(12)))
    torch.set_default_dtype(dtype)
    try:
        first, second = (InFloat32(model=model, **controller) for model in models)
        rates = second.resume(first.run(5)).run(7).rates
        assert Run(**controller).run(12).scheduler.last_epoch == 12  # weights of that type too
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(rates, expected)
