"""A task whose data lies on the device as tensors, which allows stacking and CUDA graphs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lrpilot.pilot import unsteered
from lrpilot.tasks.base import BaseTask, Score, evaluating
from lrpilot.tasks.examples import BatchOrder, Examples, TaskData, example_losses
from lrpilot.tasks.randomness import seeds_varied

_EVALUATION_BATCH = 250


@dataclass(frozen=True)
class OptimizerSpec:
    """`name` is adam, adamw, sgd or pilot. `momentum` is Adam's first beta too."""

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


class Evaluation(NamedTuple):
    """A `Score` for each of n models, still on the device."""

    loss: Tensor  # [n]
    accuracy: Tensor  # [n]; NaN where there is none
    outputs: Tensor  # [n, examples, ...]
    objective: Tensor  # [n]


def evaluate(predict: Callable[[Tensor], Tensor], examples: Examples, chunk: int) -> Evaluation:
    """`predict` gives the outputs of n models for at most `chunk` inputs, as [n, inputs, ...]."""
    chunks = torch.arange(len(examples), device=examples.x.device).split(chunk)
    outputs = torch.cat([predict(examples.batch(index)[0]) for index in chunks], 1).float()
    targets = examples.y.expand(len(outputs), *examples.y.shape)
    loss = example_losses(outputs, targets).flatten(1).mean(1)
    accuracy = torch.full_like(loss, torch.nan)
    if not targets.is_floating_point():
        accuracy = (outputs.argmax(-1) == targets).flatten(1).float().mean(1)
    return Evaluation(loss, accuracy, outputs, loss)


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
    tells_passes: bool = True
    trained: bool = False  # whether its weights start from an earlier training
    usual_level: float | None = None  # where a sweep should start

    @property
    def device(self) -> torch.device:
        return self.data.train.x.device

    @property
    def title(self) -> str:
        return f"{self.name}, {self.optimizer.name}, {self.steps} steps of {self.batch_size}"

    @property
    def notes(self) -> list[str]:
        return self.data.summary.splitlines()

    @property
    def steps_per_epoch(self) -> float | None:
        return len(self.data.train) / self.batch_size if self.tells_passes else None

    def new_model(self, seed: int) -> nn.Module:
        with self.randomness(seed).active(), seeds_varied(seed), self.device:
            return self.build().to(self.device)

    def groups_of(self, model: nn.Module) -> list[dict[str, Any]]:
        groups = super().groups_of(model)
        return groups if self.roles else [{"params": [p for g in groups for p in g["params"]]}]

    def optimizer_for(self, model: nn.Module) -> torch.optim.Optimizer:
        return unsteered(model) if self.optimizer.name == "pilot" else super().optimizer_for(model)

    def new_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self.optimizer.build(groups, 1e-3 if self.optimizer.adaptive else 1e-2, fused=True)

    def batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = BatchOrder(len(self.data.train), self.batch_size, seed)
        while True:
            for index, augmentation in torch.from_numpy(order.take(100).copy()).to(self.device):
                yield self.data.train.batch(index, augmentation if self.augment else None)

    def batch_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return example_losses(model(batch[0]), batch[1]).mean()

    def score(self, model: nn.Module, part: str) -> Score:
        with evaluating(model):
            found = evaluate(lambda x: model(x)[None], getattr(self.data, part), _EVALUATION_BATCH)
        accuracy = None if found.accuracy.isnan() else float(found.accuracy)
        return Score(float(found.loss), accuracy, [found.outputs[0]])

    def content(self, seed: int) -> Iterator[Any]:
        yield self.data, self.batch_size, self.steps, self.augment
