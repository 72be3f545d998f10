"""What the integrations do alike."""

import math
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from lrpilot.pilot import Pilot
from lrpilot.scheduler import PilotLR
from lrpilot.watch.nesting import innermost


def scheduler_of(optimizer: Optimizer, others: Iterable[Any] = ()) -> PilotLR | None:
    """The PilotLR that an optimizer holds as its `scheduler`, or else its one among `others`."""
    inner = innermost(optimizer)
    candidates = [getattr(inner, "scheduler", None), *others]
    pilots = (each for each in candidates if isinstance(each, PilotLR))
    return next((pilot for pilot in pilots if innermost(pilot.optimizer) is inner), None)


def pilots_of(schedulers: Iterable[PilotLR]) -> list[Pilot]:
    """The optimizers among theirs that have weights worth keeping to hand over."""
    return [each.optimizer for each in schedulers if isinstance(each.optimizer, Pilot)]


def tell_passes(scheduler: PilotLR, loader: Any, accumulation: int) -> None:
    """Before the first step. A stream of unknown length counts as not repeated."""
    try:
        batches = len(loader)
    except (TypeError, NotImplementedError):
        return
    if batches and not scheduler.last_epoch:
        scheduler.start_over(scheduler.total_steps, math.ceil(batches / accumulation))


def undo_stop(scheduler: PilotLR, length: int | None, stopped_early: bool) -> bool:
    """On a resume, go back from the decay that a stop began to the planned `length`.

    Whoever resumes after a time limit, or after the decay's end, means to train on. An unfinished
    decay goes on if the run has no other end, or if early stopping asked for it.
    """
    changes = [row["reason"] for row in scheduler.history if row["reason"] in ("plan", "decay")]
    goes_on = not scheduler.finished and (stopped_early or length is None)
    undoes = changes[-1:] == ["decay"] and not goes_on
    if undoes and (length is None or length > scheduler.last_epoch):
        scheduler.replan(length)
    return undoes
