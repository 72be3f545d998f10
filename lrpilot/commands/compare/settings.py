"""The flags of `lrpilot compare`, and the task that they describe."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from lrpilot.fields import COUNT, POSITIVE, WHOLE, option, up_to
from lrpilot.tasks.making import find_device, make_task
from lrpilot.tasks.options import TaskOptions

SCHEDULES = ("linear", "cosine", "onecycle")
PACKAGES = {"schedule-free": "schedulefree", "prodigy": "prodigyopt"}
CONTROLLERS = ("pilot", "untrained", "replay")
UNTUNED = (*CONTROLLERS, "default", "prodigy")
METHODS = (*CONTROLLERS, "default", *SCHEDULES, *PACKAGES)
ADAM_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SGD_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)
_RATES = (lambda rates: all(map(POSITIVE[0], rates)), "numbers above 0")


@dataclass(frozen=True, kw_only=True)
class Job(TaskOptions):
    """The training run"""

    checkpoint: str | None = option(None, "the controller (default: the shipped one)")
    device: str = option("cpu", "cpu, cuda or cuda:N")

    def build(self) -> Any:
        return build_task(self)


@functools.cache
def build_task(job: Job) -> Any:
    device = find_device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return make_task(job, device, 300, 1)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The comparison"""

    methods: tuple[str, ...] | None = option(
        None,
        f"any of {', '.join(METHODS)} (default: all that are installed)",
        (lambda names: set(names) <= set(METHODS), "among " + ", ".join(METHODS)),
        nargs="+",
    )
    rates: tuple[float, ...] | None = option(
        None, "the sweep (default: seven, 3e-5 to 3e-2; 1e-3 to 1 for SGD)", _RATES, nargs="+"
    )
    built_with: tuple[float, ...] = option(
        (1e-3,), "rates to build the controller's optimizer with; a row each", _RATES, nargs="+"
    )
    seeds: int = option(3, "paired seeds", COUNT)
    first_seed: int = option(0, "the first of them", WHOLE)
    workers: int | None = option(
        None, "processes (default: as many as fit the machine)", up_to(256)
    )
    out: str = option("comparison", "the folder for results; a second command resumes from it")
    overwrite: bool = option(False, "discard the runs that are in --out", action="store_true")
