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
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.randomness import PrivateRandomness
from lrpilot.watch.roles import param_groups

Groups = list[dict[str, Any]]
Validate = Callable[[], tuple[float, Tensor]]
_PLATEAU_CHECKS = 20


@dataclass
class Method:
    optimizer: Optimizer
    after_step: Callable[[Tensor], None]
    scheduler: PilotLR | None = None


class Replay(PilotLR):
    """Takes a given list of actions, whatever it observes."""

    def __init__(self, actions: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        self.actions = actions
        super().__init__(*args, **kwargs)

    def _choose(self, observation: np.ndarray) -> Any:
        return self.actions[min(self._driver.rule.decision, len(self.actions) - 1)]


class Untrained(PilotLR):
    """The same network with the weights that it had before training."""

    def _choose(self, observation: np.ndarray) -> Any:
        if not self.history:
            with PrivateRandomness(torch.device("cpu"), 0).active():
                self._actor = Actor(self._actor.spec)
        return super()._choose(observation)


def _optimizer(task: BaseTask, groups: Groups, rate: float) -> Optimizer:
    """The task's own, with `rate` for its fastest group."""
    optimizer = task.new_optimizer(groups)
    for group in optimizer.param_groups:
        group["lr"] = rate * (group["lr"] / task.traits.rate)
    return optimizer


def controller(
    name: str,
    task: BaseTask,
    model: nn.Module,
    rate: float,
    validate: Validate,
    path: str | None,
    actions: Sequence[Any],
    groups: Groups | None = None,
) -> Method:
    optimizer = _optimizer(task, groups or param_groups(model), rate)
    for group in [] if task.traits.has_roles else optimizer.param_groups:
        group.pop("role", None)
    keywords: dict[str, Any] = {"checkpoint": path or checkpoint.SHIPPED, "validate": validate}
    keywords["process_group"] = False
    if name == "replay":
        scheduler: PilotLR = Replay(actions, optimizer, task.steps, **keywords)
    else:
        scheduler = (PilotLR if name == "pilot" else Untrained)(optimizer, task.steps, **keywords)
    return Method(optimizer, scheduler.step, scheduler)


def baseline(
    name: str,
    task: BaseTask,
    model: nn.Module,
    rate: float,
    validate: Validate,
    groups: Groups | None = None,
) -> Method:
    optimizer, steps = _optimizer(task, groups or param_groups(model), rate), task.steps
    decayed: Any = [
        {"params": group["params"], "weight_decay": group.get("weight_decay", 0.0)}
        for group in optimizer.param_groups
    ]
    if name == "schedule-free":
        import schedulefree

        kind = (
            schedulefree.AdamWScheduleFree if task.traits.adaptive else schedulefree.SGDScheduleFree
        )
        warmup = round(WARMUP_SHARE * steps)
        optimizer = kind(decayed, rate, warmup_steps=warmup)
        optimizer.train()
        return Method(optimizer, lambda loss: None)
    if name == "prodigy":  # as its authors advise: a rate of 1 under a cosine
        from prodigyopt import Prodigy

        optimizer, name = Prodigy(decayed, rate), "cosine"
    if name == "plateau":
        return Method(optimizer, _on_plateau(optimizer, steps, validate))
    peaks = [group["lr"] for group in optimizer.param_groups]
    cycles = bool({"momentum", "betas"} & set(optimizer.defaults))
    schedules: dict[str, Callable[[], lr_scheduler.LRScheduler]] = {
        "constant": lambda: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
        "linear": lambda: lr_scheduler.LambdaLR(optimizer, lambda s: warmup_and_decay(s, steps)),
        "step": lambda: lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4]),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, steps),
        "onecycle": lambda: lr_scheduler.OneCycleLR(optimizer, peaks, steps, cycle_momentum=cycles),
    }
    scheduler = schedules["linear" if name == "default" else name]()
    return Method(optimizer, lambda loss: scheduler.step())


def _on_plateau(optimizer: Optimizer, steps: int, validate: Validate) -> Callable[[Tensor], None]:
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
    taken, every = iter(range(1, steps + 1)), max(1, steps // _PLATEAU_CHECKS)

    def after_step(loss: Tensor) -> None:
        if next(taken) % every == 0:
            scheduler.step(validate()[0])

    return after_step
