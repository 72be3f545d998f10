"""Adam, AdamW and SGD over the rows of a matrix, each row with its own rate and step count."""

import torch
from torch import Tensor

from lrpilot.trainees.task import OptimizerSpec

_EPS = 1e-8


class RowOptimizer:
    def __init__(self, spec: OptimizerSpec, weights: Tensor, sizes: list[int]) -> None:
        self.spec, self.weights = spec, weights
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
    def step(self, grads: list[Tensor], rates: Tensor) -> None:
        """`grads` are the [n, size] column blocks of the gradient."""
        self.steps += 1
        if self.spec.adaptive and self.weights.device.type == "cpu":
            self.fused_step(grads, rates.tolist())
        else:
            self.plain_step(torch.cat(grads, dim=1), rates.float()[:, None])

    def plain_step(self, grad: Tensor, rates: Tensor) -> None:
        spec, weights = self.spec, self.weights
        if spec.weight_decay and spec.name == "adamw":
            weights.mul_(1 - rates * spec.weight_decay)
        elif spec.weight_decay:
            grad = grad.add(weights, alpha=spec.weight_decay)
        if not spec.adaptive:
            torch.add(grad, self.first, alpha=spec.momentum, out=self.first)
            weights.addcmul_(self.first, rates, value=-1)
            return
        self.first.lerp_(grad, 1 - spec.momentum)
        self.second.mul_(spec.beta2).addcmul_(grad, grad, value=1 - spec.beta2)
        steps = self.steps.double()
        spread = (self.second / (1 - spec.beta2**steps).float()).sqrt_().add_(_EPS)
        weights.addcmul_(self.first / spread, rates / (1 - spec.momentum**steps).float(), value=-1)

    def fused_step(self, grads: list[Tensor], rates: list[float]) -> None:
        """The kernel of `Adam(fused=True)`, once a row: one pass over memory in place of seven."""
        spec = self.spec
        kernel = torch._fused_adamw_ if spec.name == "adamw" else torch._fused_adam_
        by_row = zip(*(grad.unbind() for grad in grads), strict=True)
        for (weights, first, second, steps), row, rate in zip(
            self.rows, by_row, rates, strict=True
        ):
            kernel(
                weights,
                row,
                first,
                second,
                [],
                steps,
                lr=rate,
                beta1=spec.momentum,
                beta2=spec.beta2,
                weight_decay=spec.weight_decay,
                eps=_EPS,
                amsgrad=False,
                maximize=False,
            )
