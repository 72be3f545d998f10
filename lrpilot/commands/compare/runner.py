"""One run of one method in a plain PyTorch loop: the reference that the fast paths are judged by.

On the CPU a classifier's convolutions are rewritten, which is exact and the same for every method.
"""

import dataclasses
import itertools
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.commands.compare import methods
from lrpilot.commands.compare.settings import CONTROLLERS, Job
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask, evaluate
from lrpilot.trainees.single import rewritten
from lrpilot.watch.roles import param_groups

__all__ = ["evaluate", "run_once", "train"]
_CURVE_POINTS = 100
_CALIBRATION_BATCHES = 50


def _donor(job: Job, task: BaseTask) -> BaseTask:
    """Another task of the same length and kind of optimizer, whose actions the control replays."""
    other = "lenet5" if job.task is None and job.architecture == "mlp" else "mlp"
    donor = Job(architecture=other, steps=task.steps, device=job.device).build()
    kin = OptimizerSpec("adam" if task.traits.adaptive else "sgd")
    return dataclasses.replace(
        donor, optimizer=task.optimizer if isinstance(task, TensorTask) else kin
    )


def train(
    job: Job, task: BaseTask, name: str, rate: float, seed: int, validations: int = 0
) -> tuple[nn.Module, methods.Method, list[float], list[float]]:
    """The trained model, the method, and every step's loss and rate.

    A controller is told the validation loss `validations` times, evenly spaced.
    """
    model = task.new_model(seed)
    fast = isinstance(task, TensorTask) and task.device.type == "cpu"
    model, groups = rewritten(task, model) if fast else (model, param_groups(model))  # type: ignore[arg-type]

    def validate() -> tuple[float, Tensor]:
        loss, _, outputs = task.score(model, "val")
        return loss, torch.cat(outputs)

    if name in CONTROLLERS:
        actions = []
        if name == "replay":
            donor = train(job, _donor(job, task), "pilot", rate, seed)[1].scheduler
            assert donor is not None
            actions = [entry["action"] for entry in donor.history if entry["reason"] == "decision"]
        method = methods.controller(
            name, task, model, rate, validate, job.checkpoint, actions, groups
        )
    else:
        method = methods.baseline(name, task, model, rate, validate, groups)

    batches, rates = task.batches(seed), []
    losses = torch.empty(task.steps, device=task.device)
    with task.randomness(seed + 1).active():
        for step, batch in enumerate(itertools.islice(batches, task.steps)):
            loss = task.batch_loss(model, batch)
            model.zero_grad()
            task.backward(model, loss)
            method.optimizer.step()
            # Of groups that a controller sets apart, the one in the middle stands for all.
            every = method.optimizer.param_groups
            group = sorted(every, key=lambda group: group["lr"])[len(every) // 2]
            rates.append(group.get("scheduled_lr", group["lr"]) * group.get("d", 1.0))
            due = step * validations // task.steps < (step + 1) * validations // task.steps
            if due and method.scheduler:
                method.scheduler.observe_validation(task.score(model, "val").loss)
            method.after_step(loss)
            losses[step] = loss.detach()
        if name == "schedule-free":
            # It is judged at its averaged weights, for which batch norm has no statistics yet.
            method.optimizer.eval()  # type: ignore[attr-defined]
            with torch.no_grad():
                for batch in itertools.islice(batches, _CALIBRATION_BATCHES):
                    task.batch_loss(model, batch)
    return model, method, losses.tolist(), rates


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def run_once(job: Job, name: str, rate: float, seed: int) -> dict[str, Any]:
    """A loss of None means that the run diverged."""
    task, began = job.build(), time.perf_counter()
    model, _, losses, rates = train(job, task, name, rate, seed)
    test_loss, accuracy, _ = task.score(model, "test")
    parts = np.array_split(np.arange(task.steps), min(_CURVE_POINTS, task.steps))
    return {
        "method": name,
        "rate": rate,
        "seed": seed,
        "val_loss": _finite(task.score(model, "val").loss),
        "test_loss": _finite(test_loss),
        "test_accuracy": accuracy,
        "seconds": round(time.perf_counter() - began, 2),
        "steps": [int(part[-1]) + 1 for part in parts],
        "train_losses": [_finite(float(np.mean(losses[part[0] : part[-1] + 1]))) for part in parts],
        "rates": [float(rates[part[-1]]) for part in parts],
    }
