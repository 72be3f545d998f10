"""The flags of `lrpilot compare`, and the task that they describe."""

from dataclasses import dataclass
from typing import Any

import torch

from lrpilot.commands.compare.entrants import METHODS
from lrpilot.fields import COUNT, POSITIVE, WHOLE, option, up_to
from lrpilot.tasks.making import find_device, make_task
from lrpilot.tasks.options import TaskOptions

_USUAL = ", ".join(name for name, kind in METHODS.items() if kind.usual)


@dataclass(frozen=True, kw_only=True)
class Job(TaskOptions):
    """The training run"""

    device: str = option("cpu", "cpu, cuda or cuda:N")

    def build(self) -> Any:
        device = find_device(self.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return make_task(self, device, 300, 1)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The comparison"""

    checkpoint: tuple[str, ...] | None = option(
        None,
        "controllers of your own, to set beside the shipped one",
        nargs="+",
        action="extend",
        metavar="[NAME=]PATH",
    )
    methods: tuple[str, ...] | None = option(
        None,
        f"any of {', '.join(METHODS)} (default: {_USUAL})",
        (lambda names: set(names) <= set(METHODS), "among " + ", ".join(METHODS)),
        nargs="+",
    )
    rates: tuple[float, ...] | None = option(
        None,
        "where a sweep starts; it widens while its best rate is at an edge "
        "(default: seven, 3e-5 to 3e-2; 1e-3 to 1 for SGD)",
        (lambda rates: all(map(POSITIVE[0], rates)), "numbers above 0"),
        nargs="+",
    )
    seeds: int = option(3, "paired seeds", COUNT)
    first_seed: int = option(0, "the first of them", WHOLE)
    workers: int | None = option(
        None, "processes (default: as many as fit the machine)", up_to(256)
    )
    out: str = option("comparison", "the folder for results; a second command resumes from it")
    overwrite: bool = option(False, "discard the runs that are in --out", action="store_true")
