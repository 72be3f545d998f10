"""Each method as an optimizer and what to do after each of its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from lrpilot import checkpoint
from lrpilot.control.actor import Actor
from lrpilot.control.rules import WARMUP_SHARE, warmup_and_decay
from lrpilot.scheduler import PilotLR
from lrpilot.trainees.task import PrivateRandomness, Task

Validate = Callable[[], tuple[float, Tensor]]
_PLATEAU_CHECKS = 20


@dataclass
class Method:
    optimizer: Optimizer
    after_step: Callable[[Tensor], None]
    scheduler: PilotLR | None = None


class Replay(PilotLR):
    """Takes a given list of actions, whatever it observes."""

    def __init__(self, actions: Sequence[float], *args: Any, **kwargs: Any) -> None:
        self.actions = actions
        super().__init__(*args, **kwargs)

    def _choose(self, observation: np.ndarray) -> float:
        return self.actions[min(self._rule.decision, len(self.actions) - 1)]


class Untrained(PilotLR):
    """The same network with the weights that it had before training."""

    def _choose(self, observation: np.ndarray) -> float:
        if not self.history:
            with PrivateRandomness(torch.device("cpu"), 0).active():
                self._actor = Actor(self._actor.spec)
        return super()._choose(observation)


def controller(
    name: str,
    task: Task,
    model: nn.Module,
    rate: float,
    validate: Validate,
    path: str | None,
    actions: Sequence[float],
) -> Method:
    optimizer = task.optimizer.build(model.parameters(), rate, fused=True)
    keywords: dict[str, Any] = {"checkpoint": path or checkpoint.SHIPPED, "validate": validate}
    keywords["process_group"] = False
    if name == "replay":
        scheduler: PilotLR = Replay(actions, optimizer, task.steps, **keywords)
    else:
        scheduler = (PilotLR if name == "pilot" else Untrained)(optimizer, task.steps, **keywords)
    return Method(optimizer, scheduler.step, scheduler)


def baseline(name: str, task: Task, model: nn.Module, rate: float, validate: Validate) -> Method:
    spec, steps, params = task.optimizer, task.steps, model.parameters()
    if name == "schedule-free":
        import schedulefree

        kind = schedulefree.AdamWScheduleFree if spec.adaptive else schedulefree.SGDScheduleFree
        warmup = round(WARMUP_SHARE * steps)
        optimizer = kind(params, rate, weight_decay=spec.weight_decay, warmup_steps=warmup)
        optimizer.train()
        return Method(optimizer, lambda loss: None)
    if name == "prodigy":  # as its authors advise: a rate of 1 under a cosine
        from prodigyopt import Prodigy

        optimizer, name = Prodigy(params, rate, weight_decay=spec.weight_decay), "cosine"
    else:
        optimizer = spec.build(params, rate, fused=True)
    if name == "plateau":
        return Method(optimizer, _on_plateau(optimizer, steps, validate))
    schedules: dict[str, Callable[[], lr_scheduler.LRScheduler]] = {
        "constant": lambda: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
        "linear": lambda: lr_scheduler.LambdaLR(optimizer, lambda s: warmup_and_decay(s, steps)),
        "step": lambda: lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4]),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, steps),
        "onecycle": lambda: lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps),
    }

    scheduler = schedules[name]()
    return Method(optimizer, lambda loss: scheduler.step())


def _on_plateau(optimizer: Optimizer, steps: int, validate: Validate) -> Callable[[Tensor], None]:
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
    taken, every = iter(range(1, steps + 1)), max(1, steps // _PLATEAU_CHECKS)

    def after_step(loss: Tensor) -> None:
        if next(taken) % every == 0:
            scheduler.step(validate()[0])

    return after_step
