"""One run of one method, as a record."""

import math
import time
from functools import partial
from typing import Any

import numpy as np

from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.settings import Job
from lrpilot.tasks.base import BaseTask

_CURVE_POINTS = 100


def _method(job: Job, task: BaseTask, name: str, rate: float, seed: int) -> Any:
    return {
        "pilot": partial(methods.pilot_lr, task, rate=rate, checkpoint=job.checkpoint),
        "untrained": partial(methods.untrained, task, checkpoint=job.checkpoint),
        "replay": partial(methods.replay, task, checkpoint=job.checkpoint, seed=seed),
        "default": partial(methods.default, task),
        "linear": partial(methods.linear, task, rate=rate),
        "cosine": partial(methods.cosine, task, rate=rate),
        "onecycle": partial(methods.one_cycle, task, rate=rate),
        "schedule-free": partial(methods.schedule_free, task, rate=rate),
        "prodigy": partial(methods.prodigy, task),
    }[name]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def run_once(job: Job, name: str, rate: float, seed: int) -> dict[str, Any]:
    """A loss of None means that the run diverged."""
    task, began = job.build(), time.perf_counter()
    model, _, losses, rates = train(task, seed, _method(job, task, name, rate, seed))
    test = task.score(model, "test")
    parts = np.array_split(np.arange(task.steps), min(_CURVE_POINTS, task.steps))
    return {
        "method": name,
        "rate": rate,
        "seed": seed,
        "val_loss": _finite(task.score(model, "val").loss),
        "test_loss": _finite(test.loss),
        "test_accuracy": test.accuracy,
        "seconds": round(time.perf_counter() - began, 2),
        "steps": [int(part[-1]) + 1 for part in parts],
        "train_losses": [_finite(float(np.mean(losses[part[0] : part[-1] + 1]))) for part in parts],
        "rates": [float(rates[part[-1]]) for part in parts],
    }
