"""A family task with the trimmings of a real recipe, which the stacked trainees do not take."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.tasks.examples import example_losses
from lrpilot.tasks.tensors import TensorTask

Groups = list[dict[str, Any]]


class Lion(Optimizer):
    """Chen et al. 2023 (arXiv 2302.06675): a step is the sign of a smoothed gradient."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            quick, slow = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p] = self.state[p] or {"mean": torch.zeros_like(p)}
                p.sub_(state["mean"].lerp(p.grad, 1 - quick).sign_(), alpha=group["lr"])
                state["mean"].lerp_(p.grad, 1 - slow)


def muon(groups: Groups) -> Optimizer:
    """Muon takes the matrices. The other weights get an Adam that no controller sets."""
    rest = [p for group in groups for p in group["params"] if p.dim() != 2]
    groups = [group | {"params": [p for p in group["params"] if p.dim() == 2]} for group in groups]
    optimizer = torch.optim.Muon([group for group in groups if group["params"]])
    if rest:
        beside = torch.optim.Adam(rest, fused=True)
        optimizer.register_step_post_hook(lambda *_: beside.step())
    return optimizer


# Each with the rate at which a sweep starts, for weights of a size of about 0.1.
OPTIMIZERS: dict[str, tuple[Callable[[Groups], Optimizer], float]] = {
    "rmsprop": (torch.optim.RMSprop, 4e-3),
    "adagrad": (lambda groups: torch.optim.Adagrad(groups, foreach=True), 5e-2),
    "adadelta": (torch.optim.Adadelta, 2.0),
    "lion": (Lion, 1.5e-3),
    "muon": (muon, 3e-2),
}


@dataclass(frozen=True, eq=False)
class Recipe(TensorTask):
    resident: ClassVar[bool] = False

    other_optimizer: str | None = None  # one of OPTIMIZERS, in place of `optimizer`
    clip: float | None = None
    smoothing: float = 0.0  # of the labels, in training
    loss_scale: float = 1.0
    ramp: int = 0  # steps over which the loss's weight rises from next to nothing
    hover: float = 0.0  # if set, the loss is noise of this size about 0, with the usual gradient

    @property
    def title(self) -> str:
        name = self.other_optimizer or self.optimizer.name
        return f"{self.name}, {name}, {self.steps} steps of {self.batch_size}"

    def new_optimizer(self, groups: Groups) -> Optimizer:
        if self.other_optimizer:
            return OPTIMIZERS[self.other_optimizer][0](groups)
        return super().new_optimizer(groups)

    def batches(self, seed: int) -> Iterator[Any]:
        for step, batch in enumerate(super().batches(seed), 1):
            yield *batch, self.loss_scale * min(1.0, step / (self.ramp or 1))

    def batch_loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss = self._weighted_loss(model, *batch)
        return loss - loss.detach() + self.hover * torch.randn_like(loss) if self.hover else loss

    def _weighted_loss(self, model: nn.Module, x: Tensor, y: Tensor, weight: float) -> Tensor:
        if self.smoothing and not y.is_floating_point():
            logits = model(x).flatten(0, -2)
            return weight * F.cross_entropy(logits, y.flatten(), label_smoothing=self.smoothing)
        loss = example_losses(model(x), y).mean()
        return loss if weight == 1 else weight * loss
