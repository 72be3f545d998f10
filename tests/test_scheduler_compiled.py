"""Steps that are compiled, or captured in a graph."""

from functools import partial

import pytest
import torch
from scheduler_runs import Run, assert_close
from torch import nn, optim

from lrpilot import param_groups
from lrpilot.errors import UserError
from lrpilot.watch import sensor
from lrpilot.watch.traits import momentum_of

pytestmark = pytest.mark.filterwarnings("error:.*pilot")
SGD = partial(optim.SGD, lr=0.1, momentum=0.9)


def two_groups(model):
    return param_groups(model[4])


class Compiled(Run):
    """The optimizer's step and the scheduler's, in one function."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        torch.compiler.reset()
        self.graphs = []
        self.report = torch.compile(self.both, backend=self.backend)

    def backend(self, graph, inputs):
        self.graphs.append(self.taken)
        return graph.forward

    def optimize(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        return loss.detach()

    def both(self, loss):
        self.optimizer.step()
        self.scheduler.step(loss)


@pytest.mark.parametrize(("make", "steered"), [(optim.AdamW, True), (SGD, False)])
def test_the_optimizers_step_compiles_once_and_the_schedulers_runs_eagerly(make, steered):
    run = Compiled(make, groups=two_groups).run(12)
    assert run.graphs
    assert max(run.graphs) <= (make is SGD)  # whose first step makes its buffers
    assert (momentum_of(run.optimizer.param_groups[0]) != pytest.approx(0.9)) == steered
    eager = Run(make, groups=two_groups, momentum=steered).run(12)
    assert_close(run.rates[1:], eager.rates[1:], rtol=1e-2 if steered else 0.1)


class Graphed(Run):
    """As with a CUDA graph: a replay calls no hook, keeps the floats that were captured, and
    writes to the gradients that were."""

    def __init__(self, make, capture_at=2, eager_at=(), **options):
        super().__init__(make, **options)
        self.capture_at, self.eager_at = capture_at, eager_at
        self.weights = list(self.model.parameters())

    def optimize(self):
        if self.taken == self.capture_at:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sensor, "_capturing", lambda: True)
                loss = super().optimize()
            self.groups = [dict(group) for group in self.optimizer.param_groups]
            self.gradients = [weight.grad for weight in self.weights]
            return loss
        if self.taken < self.capture_at or self.taken in self.eager_at:
            return super().optimize()
        visible, groups = [weight.grad for weight in self.weights], self.optimizer.param_groups
        loss = self.loss()
        new = torch.autograd.grad(loss, self.weights)
        for weight, static, gradient in zip(self.weights, self.gradients, new, strict=True):
            weight.grad = static.copy_(gradient)
        self.optimizer.param_groups = self.groups
        type(self.optimizer).step.__wrapped__(self.optimizer)
        self.optimizer.param_groups = groups
        for weight, gradient in zip(self.weights, visible, strict=True):
            weight.grad = gradient
        return loss


def adam(groups, tensor_betas=False):
    betas = tuple(map(torch.tensor if tensor_betas else float, (0.9, 0.999)))
    return optim.Adam(groups, torch.tensor(1e-3), betas)


@pytest.mark.parametrize("eager_at", [(), (7,), range(3, 40, 5)])
def test_replays_are_counted_and_sampled_among_eager_steps(eager_at):
    options = {"steps": 40, "groups": nn.Module.parameters}
    run = Graphed(adam, eager_at=eager_at, **options).run(40)
    assert run.scheduler.finished
    assert run.rates == Run(adam, **options).run(40).rates


def test_a_momentum_is_steered_only_if_replays_see_it():
    run = Graphed(adam, capture_at=0).run(30)
    assert {momentum_of(group) for group in run.groups + run.optimizer.param_groups} == {0.9}
    assert not any(entry.get("momentum") for entry in run.entries()[1:])
    assert_close(run.rates, Run(adam, momentum=False).run(30).rates, rtol=0.1)
    live = partial(adam, tensor_betas=True)
    assert Graphed(live).run(30).rates == Run(live).run(30).rates


def test_a_float_rate_in_a_graph_is_refused():
    with pytest.raises(UserError, match=r"lr=torch\.tensor"):
        Graphed(optim.Adam).run(3)
