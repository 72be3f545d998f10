"""One run of one method: a plain PyTorch loop over a stock model, as a user would write it."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.compare import methods
from lrpilot.compare.settings import CONTROLLERS, Job
from lrpilot.fast import accelerate
from lrpilot.trainees.examples import BatchOrder, Examples, example_losses
from lrpilot.trainees.task import PrivateRandomness, Task

_CURVE_POINTS = 100
_CALIBRATION_BATCHES = 50
_EVALUATION_BATCH = 250


@torch.no_grad()
def evaluate(model: nn.Module, examples: Examples) -> tuple[float, float | None, list[Tensor]]:
    """Loss, accuracy (None for regression), and the outputs in chunks."""
    chunks = torch.arange(len(examples), device=examples.x.device).split(_EVALUATION_BATCH)
    model.eval()
    outputs = [model(examples.batch(index)[0]) for index in chunks]
    model.train()
    pairs = list(zip(outputs, examples.y.split(_EVALUATION_BATCH), strict=True))
    loss = float(torch.cat([example_losses(*pair) for pair in pairs]).mean())
    if examples.y.is_floating_point():
        return loss, None, outputs
    return loss, float(torch.cat([out.argmax(-1) == y for out, y in pairs]).float().mean()), outputs


def _batches(task: Task, order: BatchOrder, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    for first in range(0, steps, 1000):
        block = torch.from_numpy(order.take(min(1000, steps - first)).copy()).to(task.device)
        for index, augmentation in block:
            yield task.data.train.batch(index, augmentation if task.augment else None)


def _donor(job: Job, task: Task) -> Task:
    """Another task of the same length and optimizer, whose actions the control replays."""
    other = "lenet5" if job.task is None and job.architecture == "mlp" else "mlp"
    donor = Job(architecture=other, steps=task.steps, device=job.device).build()
    return dataclasses.replace(donor, optimizer=task.optimizer)


def train(
    job: Job, task: Task, name: str, rate: float, seed: int
) -> tuple[nn.Module, methods.Method, list[float], list[float]]:
    """The trained model, the method, and every step's loss and rate."""
    model = task.new_model(seed)
    if task.device.type == "cpu":  # exact, and the same for every method
        example = task.data.train.batch(torch.arange(2))[0]
        model = accelerate(model, example, weight_decay=task.optimizer.weight_decay > 0)

    def validate() -> tuple[float, Tensor]:
        loss, _, outputs = evaluate(model, task.data.val)
        return loss, torch.cat(outputs)

    if name in CONTROLLERS:
        actions = []
        if name == "replay":
            donor = train(job, _donor(job, task), "pilot", rate, seed)[1].scheduler
            assert donor is not None
            actions = [entry["action"] for entry in donor.history if entry["reason"] == "decision"]
        method = methods.controller(name, task, model, rate, validate, job.checkpoint, actions)
    else:
        method = methods.baseline(name, task, model, rate, validate)

    order, rates = BatchOrder(len(task.data.train), task.batch_size, seed), []
    losses = torch.empty(task.steps, device=task.device)
    with PrivateRandomness(task.device, seed + 1).active():
        for step, (x, y) in enumerate(_batches(task, order, task.steps)):
            loss = example_losses(model(x), y).mean()
            method.optimizer.zero_grad()
            loss.backward()
            method.optimizer.step()
            group = method.optimizer.param_groups[0]
            rates.append(group.get("scheduled_lr", group["lr"]) * group.get("d", 1.0))
            method.after_step(loss)
            losses[step] = loss.detach()
        if name == "schedule-free":
            # It is judged at its averaged weights, for which batch norm has no statistics yet.
            method.optimizer.eval()  # type: ignore[attr-defined]
            with torch.no_grad():
                for x, _ in _batches(task, order, _CALIBRATION_BATCHES):
                    model(x)
    return model, method, losses.tolist(), rates


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def run_once(job: Job, name: str, rate: float, seed: int) -> dict[str, Any]:
    """A loss of None means that the run diverged."""
    task, began = job.build(), time.perf_counter()
    model, _, losses, rates = train(job, task, name, rate, seed)
    test_loss, accuracy, _ = evaluate(model, task.data.test)
    parts = np.array_split(np.arange(task.steps), min(_CURVE_POINTS, task.steps))
    return {
        "val_loss": _finite(evaluate(model, task.data.val)[0]),
        "test_loss": _finite(test_loss),
        "test_accuracy": accuracy,
        "seconds": round(time.perf_counter() - began, 2),
        "steps": [int(part[-1]) + 1 for part in parts],
        "train_losses": [_finite(float(np.mean(losses[part[0] : part[-1] + 1]))) for part in parts],
        "rates": [float(rates[part[-1]]) for part in parts],
    }
