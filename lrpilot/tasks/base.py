"""What every kind of task offers to the loops that train it."""

import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.control.schedule import OptimizerTraits
from lrpilot.tasks.randomness import PrivateRandomness
from lrpilot.watch.describe import describe
from lrpilot.watch.roles import param_groups

VALIDATIONS = 8  # in a run that hands over its validation loss


class Score(NamedTuple):
    loss: float
    accuracy: float | None
    outputs: list[Tensor]  # in chunks, for the same examples every time
    metric: float | None = None

    @property
    def objective(self) -> float:
        """What a run is judged by."""
        return self.loss if self.metric is None else self.metric


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode again: a frozen batch norm stays frozen."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


class BaseTask(ABC):
    """One training job, short of its seed and its rates. A seed fixes all that is random in it."""

    name: str
    steps: int
    clip: float | None = None
    stacks_well: bool = False  # whether several trainees run faster stacked than in a loop
    start_level: float | None = None
    validations: int = 0  # how often in a run the controller is told the validation loss
    metric: Any = None  # takes the loss's place as the objective
    maximize: bool = False  # whether a higher `Score.objective` is better

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def new_model(self, seed: int) -> nn.Module: ...

    @abstractmethod
    def new_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """With its untuned rate."""

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Any]:
        """Training batches on the device, without end."""

    @abstractmethod
    def batch_loss(self, model: nn.Module, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, model: nn.Module, part: str) -> Score:
        """In eval mode, on "val" or "test"."""

    @abstractmethod
    def content(self, seed: int) -> Iterator[Any]:
        """The data and the settings that decide a run of this seed."""

    @property
    def objective_name(self) -> str:
        name = getattr(self.metric, "__name__", "")
        known = name.isidentifier() and name != "loss"
        return "loss" if self.metric is None else name if known else "metric"

    @property
    def steps_per_epoch(self) -> float | None:
        """If the controller is told it."""
        return None

    def validates_after(self, step: int) -> bool:
        """Whether the controller is told the validation loss after this step, counted from 0."""
        return step * self.validations // self.steps < (step + 1) * self.validations // self.steps

    def blaming(self, part: str) -> contextlib.AbstractContextManager[None]:
        """Where the code is the user's, its errors become one message."""
        return contextlib.nullcontext()

    def lasting(self, steps: int) -> Self:
        """The same task at another length. It shares the data, and the `traits` once measured."""
        other = copy.copy(self)
        vars(other).update(steps=steps, traits=self.traits)
        return other

    def with_test(self) -> Self:
        """The same task, with test examples that are no part of its validation."""
        return self

    @property
    def role_hints(self) -> dict[str, Any]:
        """For `param_groups` and `Pilot`."""
        return {}

    def groups_of(self, model: nn.Module) -> list[dict[str, Any]]:
        return param_groups(model)

    def optimizer_for(self, model: nn.Module) -> Optimizer:
        """With its untuned rate."""
        return self.new_optimizer(self.groups_of(model))

    @property
    def notes(self) -> list[str]:
        """What the user should know of how it was read."""
        return []

    @functools.cached_property
    def traits(self) -> OptimizerTraits:
        return describe(self.optimizer_for(self.new_model(0)))

    def randomness(self, seed: int) -> PrivateRandomness:
        return PrivateRandomness(self.device, seed)

    def compute_gradients(self, model: nn.Module, batch: Any) -> Tensor:
        """All of a step that comes before the optimizer's. Returns the loss."""
        loss = self.batch_loss(model, batch)
        model.zero_grad()
        self.backward(model, loss)
        return loss.detach()

    def backward(self, model: nn.Module, loss: Tensor) -> None:
        with self.blaming("loss.backward()"):
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
