"""From a task, a fresh model and a rate to a `Method`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from lrpilot.commands.compare.loop import Method, train
from lrpilot.control.actor import Actor
from lrpilot.control.schedule import WARMUP_SHARE, warmup_and_decay
from lrpilot.pilot import Pilot
from lrpilot.scheduler import PilotLR
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.making import make_task
from lrpilot.tasks.options import TaskOptions
from lrpilot.tasks.randomness import PrivateRandomness
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

BUILT_WITH = 1e-3  # a controller takes from it only the ratios between groups
_CALIBRATION_BATCHES = 50


def own_optimizer(task: BaseTask, model: nn.Module, rate: float) -> Optimizer:
    """The task's own, with `rate` for its fastest group."""
    optimizer = task.optimizer_for(model)
    for group in optimizer.param_groups:
        group["lr"] = rate * (group["lr"] / task.traits.rate)
    return optimizer


def _own_groups(task: BaseTask, model: nn.Module) -> Any:
    """For another optimizer: the weights that the task's own one trains, with their decay."""
    groups = task.optimizer_for(model).param_groups
    return [{"params": g["params"], "weight_decay": g.get("weight_decay", 0.0)} for g in groups]


def _scheduled(scheduler: lr_scheduler.LRScheduler) -> Method:
    return Method(scheduler.optimizer, lambda loss: scheduler.step())


def linear(task: BaseTask, model: nn.Module, rate: float) -> Method:
    optimizer = own_optimizer(task, model, rate)
    return _scheduled(lr_scheduler.LambdaLR(optimizer, lambda s: warmup_and_decay(s, task.steps)))


def default(task: BaseTask, model: nn.Module) -> Method:
    return linear(task, model, task.traits.rate)


def cosine(task: BaseTask, model: nn.Module, rate: float) -> Method:
    return _scheduled(lr_scheduler.CosineAnnealingLR(own_optimizer(task, model, rate), task.steps))


def one_cycle(task: BaseTask, model: nn.Module, rate: float) -> Method:
    optimizer = own_optimizer(task, model, rate)
    peaks = [group["lr"] for group in optimizer.param_groups]
    cycles = bool({"momentum", "betas"} & set(optimizer.defaults))
    return _scheduled(lr_scheduler.OneCycleLR(optimizer, peaks, task.steps, cycle_momentum=cycles))


def prodigy(task: BaseTask, model: nn.Module) -> Method:
    """As its authors advise: a rate of 1 under a cosine."""
    from prodigyopt import Prodigy

    optimizer = Prodigy(_own_groups(task, model), 1.0)
    return _scheduled(lr_scheduler.CosineAnnealingLR(optimizer, task.steps))


def schedule_free(task: BaseTask, model: nn.Module, rate: float) -> Method:
    from schedulefree import AdamWScheduleFree, SGDScheduleFree

    kind = AdamWScheduleFree if task.traits.adaptive else SGDScheduleFree
    optimizer = kind(_own_groups(task, model), rate, warmup_steps=round(WARMUP_SHARE * task.steps))
    optimizer.train()

    @torch.no_grad()
    def finish(batches: Iterator[Any]) -> None:
        """It is judged at its averaged weights, for which batch norm has no statistics yet."""
        optimizer.eval()
        for batch in itertools.islice(batches, _CALIBRATION_BATCHES):
            task.batch_loss(model, batch)

    return Method(optimizer, finish=finish)


def pilot_lr(
    task: BaseTask,
    model: nn.Module,
    rate: float = BUILT_WITH,
    checkpoint: str | None = None,
) -> Method:
    def validate() -> tuple[float, Tensor]:
        score = task.score(model, "val")
        return score.loss, torch.cat(score.outputs)

    optimizer = own_optimizer(task, model, rate)
    for group in [] if task.traits.has_roles else optimizer.param_groups:
        group.pop("role", None)
    pilot = PilotLR(
        optimizer,
        task.steps,
        steps_per_epoch=task.steps_per_epoch,
        checkpoint=checkpoint,
        validate=validate,
        process_group=False,
        verbose=False,
    )
    return Method(
        optimizer, pilot.step, observe_validation=pilot.observe_validation, scheduler=pilot
    )


def pilot(
    task: BaseTask, model: nn.Module, checkpoint: str | None = None, keep_best: bool = False
) -> Method:
    options = {"checkpoint": checkpoint, "process_group": False, **task.role_hints}
    optimizer = Pilot(model, task.steps, task.steps_per_epoch, keep_best=keep_best, **options)
    return Method(
        optimizer,
        before_step=optimizer.observe,
        observe_validation=optimizer.observe_validation,
        scheduler=optimizer,
    )


def untrained(task: BaseTask, model: nn.Module, checkpoint: str | None = None) -> Method:
    """The controller's network with the weights that it had before training."""

    method = pilot_lr(task, model, checkpoint=checkpoint)
    controller = method.scheduler._controller
    with PrivateRandomness(torch.device("cpu"), 0).active():
        controller.actor = Actor(controller.actor.spec)
    method.scheduler.start_over(task.steps)
    return method


def replay(
    task: BaseTask, model: nn.Module, checkpoint: str | None = None, seed: int = 0
) -> Method:
    """The actions that the controller took on another task of this length and kind of optimizer."""
    other = "lenet5" if task.name.startswith("mlp on") else "mlp"
    kin = OptimizerSpec("adam" if task.traits.adaptive else "sgd")
    donor = dataclasses.replace(
        make_task(TaskOptions(architecture=other), task.device, task.steps, 1),
        optimizer=task.optimizer if isinstance(task, TensorTask) else kin,
    )
    run = train(donor, seed, functools.partial(pilot_lr, donor, checkpoint=checkpoint))
    actions = [row["action"] for row in run.method.scheduler.history if row["reason"] == "decision"]

    method, remaining = pilot_lr(task, model, checkpoint=checkpoint), iter(actions)
    actor = method.scheduler._controller.actor
    actor.act = lambda _, memory: (np.array([next(remaining, actions[-1])]), memory)
    method.scheduler.start_over(task.steps)
    return method
