"""What the integrations do alike."""

import math
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.pilot import Pilot
from lrpilot.scheduler import PilotLR
from lrpilot.watch.nesting import innermost

_SLACK = 0.1  # of the steps left: a smaller error waits, since each new plan bends the schedule
_NEAR_THE_END = 0.98  # of the steps: a length that was worked out by hand may be a little off


def scheduler_of(optimizer: Optimizer, others: Iterable[Any] = ()) -> PilotLR | None:
    """The PilotLR that an optimizer holds as its `scheduler`, or else its one among `others`."""
    inner = innermost(optimizer)
    candidates = [getattr(inner, "scheduler", None), *others]
    pilots = (each for each in candidates if isinstance(each, PilotLR))
    return next((pilot for pilot in pilots if innermost(pilot.optimizer) is inner), None)


def new_scheduler(optimizer: Optimizer, options: dict[str, Any], cure: str) -> PilotLR:
    """`cure` says how to train with Pilot. PilotLR's `weight_decay` is a switch, not a number."""
    names: list[str] = [name for name in ("lr_scale", "keep_best") if name in options]
    names += ["weight_decay"] * (not isinstance(options.get("weight_decay", False), bool))
    if names:
        given = ", ".join(f"{name}={options[name]!r}" for name in names)
        raise UserError(f"Only Pilot takes {given}, and this run has PilotLR. {cure}")
    return PilotLR(optimizer, **options)


def hold_ending(scheduler: PilotLR) -> None:
    """A library saves after it evaluates, so `keep_best` must leave the weights until `end`."""
    if isinstance(scheduler.optimizer, Pilot):
        scheduler.optimizer.ending.automatic = False


def end(scheduler: PilotLR, paused: bool) -> None:
    """When training is over. One that is `paused` before its plan's end is meant to be resumed."""
    goes_on = paused and scheduler.last_epoch < _NEAR_THE_END * (scheduler.total_steps or 0)
    if isinstance(scheduler.optimizer, Pilot) and not goes_on:
        scheduler.optimizer.finish()


def plan_for(scheduler: PilotLR, left: float) -> None:
    """Fit the plan to the steps that the library has left, as after some that GradScaler skips."""
    length = scheduler.last_epoch + left
    if 0 < left < math.inf and abs(length - (scheduler.total_steps or 0)) > _SLACK * left:
        scheduler.replan(int(length))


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
