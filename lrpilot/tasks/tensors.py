"""A task whose data lies on the device as tensors, which allows stacking and CUDA graphs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lrpilot.tasks.base import BaseTask, OptimizerTraits, Score, evaluating
from lrpilot.tasks.examples import BatchOrder, Examples, TaskData, example_losses
from lrpilot.tasks.randomness import seeds_varied

_EVALUATION_BATCH = 250


@dataclass(frozen=True)
class OptimizerSpec:
    """`name` is adam, adamw or sgd. `momentum` is Adam's first beta too."""

    name: str = "adam"
    weight_decay: float = 0.0
    momentum: float = 0.9
    beta2: float = 0.999

    @property
    def adaptive(self) -> bool:
        return self.name != "sgd"

    def build(self, params: Iterable[Any], lr: Any, **extra: Any) -> torch.optim.Optimizer:
        if not self.adaptive:
            return torch.optim.SGD(
                params, lr, momentum=self.momentum, weight_decay=self.weight_decay, **extra
            )
        kind = torch.optim.AdamW if self.name == "adamw" else torch.optim.Adam
        betas = (self.momentum, self.beta2)
        return kind(params, lr, betas=betas, weight_decay=self.weight_decay, **extra)


def evaluate(model: nn.Module, examples: Examples) -> Score:
    """The accuracy is None for regression."""
    chunks = torch.arange(len(examples), device=examples.x.device).split(_EVALUATION_BATCH)
    with evaluating(model):
        outputs = [model(examples.batch(index)[0]) for index in chunks]
    pairs = list(zip(outputs, examples.y.split(_EVALUATION_BATCH), strict=True))
    loss = float(torch.cat([example_losses(*pair) for pair in pairs]).mean())
    if examples.y.is_floating_point():
        return Score(loss, None, outputs)
    hits = torch.cat([out.argmax(-1) == y for out, y in pairs])
    return Score(loss, float(hits.float().mean()), outputs)


@dataclass(frozen=True, eq=False)
class TensorTask(BaseTask):
    resident: ClassVar[bool] = True  # whether its fields say all that the fast trainees must do

    name: str
    build: Callable[[], nn.Module]
    data: TaskData
    optimizer: OptimizerSpec
    batch_size: int
    steps: int
    augment: bool = False
    stacks_well: bool = False
    start_level: float | None = None
    draws_randomness: bool = True  # as dropout does; False where that is known not to happen
    roles: bool = True  # False trains it as a plain optimizer would
    validations: int = 0
    usual_level: float | None = None  # where a sweep should start

    @property
    def device(self) -> torch.device:
        return self.data.train.x.device

    @property
    def title(self) -> str:
        return f"{self.name}, {self.optimizer.name}, {self.steps} steps of {self.batch_size}"

    @property
    def traits(self) -> OptimizerTraits:
        spec = self.optimizer
        rate = 1e-3 if spec.adaptive else 1e-2
        momentum = spec.momentum if self.roles and spec.momentum else None
        return OptimizerTraits(rate, spec.adaptive, momentum, self.roles)

    @property
    def notes(self) -> list[str]:
        return self.data.summary.splitlines()

    def new_model(self, seed: int) -> nn.Module:
        with self.randomness(seed).active(), seeds_varied(seed), self.device:
            return self.build().to(self.device)

    def new_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self.optimizer.build(groups, self.traits.rate, fused=True)

    def batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = BatchOrder(len(self.data.train), self.batch_size, seed)
        while True:
            for index, augmentation in torch.from_numpy(order.take(100).copy()).to(self.device):
                yield self.data.train.batch(index, augmentation if self.augment else None)

    def batch_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return example_losses(model(batch[0]), batch[1]).mean()

    def score(self, model: nn.Module, part: str) -> Score:
        return evaluate(model, getattr(self.data, part))

    def content(self, seed: int) -> Iterator[Any]:
        yield self.data, self.batch_size, self.steps, self.augment
