"""Several trainees as one: their weights are the rows of one matrix, and each step is batched."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from lrpilot.control.controls import ROLES
from lrpilot.control.guards import Limits
from lrpilot.control.schedule import Controls
from lrpilot.tasks.examples import example_losses
from lrpilot.tasks.tensors import TensorTask
from lrpilot.trainees.resident import ResidentTrainees
from lrpilot.trainees.row_optimizer import RowOptimizer
from lrpilot.watch.meter import sgd_share
from lrpilot.watch.probe import plan_sample
from lrpilot.watch.roles import roles_by_name


def _stored(tensor: Tensor, stacked: bool = True) -> Tensor:
    """To and from the stored layout. Matrices lie transposed, as their batched gradients come."""
    return tensor.mT if tensor.dim() - stacked == 2 else tensor


class Stack(ResidentTrainees):
    """For modules that `torch.vmap` can run and that draw no random numbers. Always float32."""

    def __init__(self, task: TensorTask, seeds: Sequence[int], graph: bool = True) -> None:
        super().__init__(task, seeds, graph)
        models = {seed: task.new_model(seed) for seed in set(seeds)}
        self.model, self.randomness = models[seeds[0]], task.randomness(seeds[0] + 1)
        roles = roles_by_name(self.model)
        trained = {name: self.model.get_parameter(name) for name in roles}
        sizes = [p.numel() for p in trained.values()]
        self.flat = torch.zeros(self.size, sum(sizes), device=self.device)
        self.tensors = {
            name: _stored(part.detach().view(self.size, *_stored(p, False).shape)).requires_grad_()
            for (name, p), part in zip(trained.items(), self.flat.split(sizes, 1), strict=True)
        }
        self.leaves = list(self.tensors.values())
        self.fixed = {
            name: value.new_empty(self.size, *value.shape)
            for name, value in _named_tensors(self.model).items()
            if name not in trained
        }
        self.tensors |= self.fixed
        self.roles = list(map(ROLES.index, roles.values()))
        self.optimizer = RowOptimizer(task.optimizer, self.flat, sizes, self.roles)
        for row, seed in enumerate(seeds):
            self._copy_in(row, models[seed])

        self.plan = plan_sample([p.shape for p in trained.values()], list(roles.values()))
        self.picks = [
            (i, self._stored_index(self.leaves[i], index).to(self.device))
            for i, index in self.plan.picks
        ]
        self.flat_index = torch.stack([sum(sizes[:i]) + index for i, index in self.picks])

    @staticmethod
    def _stored_index(leaf: Tensor, index: Tensor) -> Tensor:
        if leaf.dim() != 3:
            return index
        _, rows, columns = leaf.shape
        return index % columns * rows + index // columns

    @torch.no_grad()
    def _copy_in(self, row: int, model: nn.Module) -> None:
        for name, value in _named_tensors(model).items():
            self.tensors[name][row] = value

    def _load(self, row: int, seed: int) -> None:
        self._copy_in(row, self.task.new_model(seed))
        for state in self.optimizer.state:
            state[row].zero_()

    def state_dict(self, row: int) -> dict[str, Tensor]:
        return {name: value[row].detach().clone() for name, value in self.tensors.items()}

    def model_tensors(self) -> list[Tensor]:
        return [self.flat, *self.fixed.values()]

    def output_weight(self) -> Tensor:
        return self.leaves[self.picks[self.plan.output_row][0]].detach().flatten(1)

    def _forward(self, x: Tensor) -> Tensor:
        """[n, batch, ...] inputs."""
        if _is_plain_mlp(self.model):
            return self._forward_mlp(x)
        call = vmap(lambda tensors, x: functional_call(self.model, tensors, x, tie_weights=False))
        return call(self.tensors, x)

    def _forward_mlp(self, x: Tensor) -> Tensor:
        """What vmap would run, without its cost on every call."""
        for name, layer in self.model.named_children():
            if isinstance(layer, nn.Linear):
                bias, weight = self.tensors[f"{name}.bias"], self.tensors[f"{name}.weight"]
                x = torch.baddbmm(bias[:, None], x, weight.mT)
            else:
                x = x.flatten(2) if isinstance(layer, nn.Flatten) else layer(x)
        return x

    def _step(self, batch: Tensor, controls: Sequence[Controls]) -> Tensor:
        own = self.task.optimizer.momentum
        pairs = zip(controls, self.limits or [Limits()] * self.size, strict=True)
        rows = [[*map(c.rate_of, ROLES), c.momentum or own, *limits] for c, limits in pairs]
        return self._run(self._step_rows, batch, rows)

    def _step_rows(self, batch: Tensor, controls: Tensor) -> Tensor:
        x, y = (part.unflatten(0, (self.size, -1)) for part in self._batch(batch))
        losses = example_losses(self._forward(x), y).flatten(1).mean(1)
        found = torch.autograd.grad(losses.sum(), self.leaves, materialize_grads=True)
        self.grads = [_stored(grad).reshape(self.size, -1).contiguous() for grad in found]
        rates, momenta, limits = controls[:, :-3], controls[:, -3], controls[:, -2:]
        grads = self.grads
        if not self.task.optimizer.adaptive:
            squares = torch.stack([grad.square().sum(dim=1) for grad in grads], dim=1)
            own = torch.stack([rates[:, role] for role in self.roles], dim=1).float()
            self.exact = (own * squares).sum(dim=1, keepdim=True)
            length = (own.square() * squares).sum(dim=1).sqrt()
            share = sgd_share(self.exact[:, 0], length, *limits.T.float())
            grads = [grad * share[:, None] for grad in grads]
        self.optimizer.step(grads, rates, momenta)
        return losses.detach()

    def _predict(self, x: Tensor) -> Tensor:
        return self._forward(x.expand(self.size, *x.shape))

    def _weights(self) -> Tensor:
        return self.flat.index_select(1, self.flat_index.flatten()).unflatten(
            1, (len(self.picks), -1)
        )

    def _gradients(self) -> Tensor:
        return torch.stack([self.grads[i].index_select(1, index) for i, index in self.picks], dim=1)

    def _all_gradients(self, row: int) -> list[Tensor | None]:
        return [grad[row] for grad in self.grads]

    def _row_state(self) -> list[Tensor]:
        return [self.flat, *self.fixed.values(), *self.optimizer.state]


def _is_plain_mlp(module: nn.Module) -> bool:
    return (
        type(module) is nn.Sequential
        and type(module[0]) is nn.Flatten
        and all(
            type(layer) in (nn.ReLU, nn.Tanh, nn.GELU)
            or (type(layer) is nn.Linear and layer.bias is not None)
            for layer in list(module)[1:]
        )
    )


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
