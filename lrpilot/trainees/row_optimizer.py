"""Adam, AdamW and SGD over the rows of a matrix, each row with its own controls and step count."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lrpilot.tasks.tensors import OptimizerSpec

_EPS = 1e-8


class RowOptimizer:
    """The columns are blocks of `sizes`. `roles` says which of the rates each one takes."""

    def __init__(
        self, spec: OptimizerSpec, weights: Tensor, sizes: list[int], roles: list[int]
    ) -> None:
        self.spec, self.weights = spec, weights
        self.blocks = {role: [i for i, own in enumerate(roles) if own == role] for role in roles}
        self.columns = torch.tensor(roles).repeat_interleave(torch.tensor(sizes)).to(weights.device)
        self.first = torch.zeros_like(weights)
        self.second = torch.zeros_like(weights if spec.adaptive else weights[:, :0])
        self.steps = weights.new_zeros(len(weights), 1)
        self.state = [self.first, self.second, self.steps]
        if spec.adaptive:
            self.rows = [
                (*(list(t[row].split(sizes)) for t in (weights, self.first, self.second)), step)
                for row, step in enumerate([step] * len(sizes) for step in self.steps[:, 0])
            ]

    @torch.no_grad()
    def step(self, grads: list[Tensor], rates: Tensor, momenta: Tensor) -> None:
        """`grads` are the [n, size] blocks of the gradient, `rates` [n, roles], `momenta` [n]."""
        self.steps += 1
        if self.spec.adaptive and self.weights.device.type == "cpu":
            self.fused_step(grads, rates.tolist(), momenta.tolist())
        else:
            by_column = rates.float().index_select(1, self.columns)
            self.plain_step(torch.cat(grads, dim=1), by_column, momenta[:, None])

    def plain_step(self, grad: Tensor, rates: Tensor, momenta: Tensor) -> None:
        spec, weights = self.spec, self.weights
        if spec.weight_decay and spec.name == "adamw":
            weights.mul_(1 - rates * spec.weight_decay)
        elif spec.weight_decay:
            grad = grad.add(weights, alpha=spec.weight_decay)
        if not spec.adaptive:
            torch.addcmul(grad, self.first, momenta.float(), out=self.first)
            weights.addcmul_(self.first, rates, value=-1)
            return
        self.first.lerp_(grad, (1 - momenta).float())
        self.second.mul_(spec.beta2).addcmul_(grad, grad, value=1 - spec.beta2)
        steps = self.steps.double()
        spread = (self.second / (1 - spec.beta2**steps).float()).sqrt_().add_(_EPS)
        weights.addcmul_(self.first / spread, rates / (1 - momenta**steps).float(), value=-1)

    def fused_step(self, grads: list[Tensor], rates: list[Any], momenta: list[float]) -> None:
        """The kernel of `Adam(fused=True)`, once a rate: one pass over memory in place of seven."""
        spec = self.spec
        kernel = torch._fused_adamw_ if spec.name == "adamw" else torch._fused_adam_
        fixed: Any = {"beta2": spec.beta2, "weight_decay": spec.weight_decay, "eps": _EPS}
        fixed |= {"amsgrad": False, "maximize": False}
        for i, grad in enumerate(zip(*(grad.unbind() for grad in grads), strict=True)):
            weights, first, second, steps = self.rows[i]
            calls = defaultdict[float, list[int]](list)
            for role, blocks in self.blocks.items():
                calls[rates[i][role]] += blocks
            for rate, blocks in calls.items():
                w, g, m, v = ([part[j] for j in blocks] for part in (weights, grad, first, second))
                kernel(w, g, m, v, [], steps[: len(blocks)], lr=rate, beta1=momenta[i], **fixed)
