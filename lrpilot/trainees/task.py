"""One training job, short of its seed and its rates."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lrpilot.trainees.examples import TaskData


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

    def build(self, params: Iterable[Tensor], lr: Any, **extra: Any) -> torch.optim.Optimizer:
        if not self.adaptive:
            return torch.optim.SGD(
                params, lr, momentum=self.momentum, weight_decay=self.weight_decay, **extra
            )
        kind = torch.optim.AdamW if self.name == "adamw" else torch.optim.Adam
        betas = (self.momentum, self.beta2)
        return kind(params, lr, betas=betas, weight_decay=self.weight_decay, **extra)


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    build: Callable[[], nn.Module]
    data: TaskData
    optimizer: OptimizerSpec
    batch_size: int
    steps: int
    augment: bool = False
    stacks_well: bool = False  # whether several trainees run faster stacked than in a loop
    start_level: float | None = None

    @property
    def device(self) -> torch.device:
        return self.data.train.x.device

    def new_model(self, seed: int) -> nn.Module:
        with PrivateRandomness(self.device, seed).active(), self.device:
            return self.build().to(self.device)


class PrivateRandomness:
    """A stream for initialisation and dropout that neither reads nor moves the caller's."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])
        self.states = [
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in self.generators
        ]

    def _swap(self) -> None:
        for i, generator in enumerate(self.generators):
            current = generator.get_state()
            generator.set_state(self.states[i])
            self.states[i] = current

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
