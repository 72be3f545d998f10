"""What the integrations do alike."""

import math
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrpilot.errors import UserError
from lrpilot.pilot import Pilot
from lrpilot.scheduler import PilotLR, Uncounted
from lrpilot.watch.nesting import innermost

_SLACK = 0.1  # of the steps left: a smaller error waits, since each new plan bends the schedule
_NEAR_THE_END = 0.98  # of the steps: a length that was worked out by hand may be a little off


class PilotAsScheduler(LRScheduler):
    """Libraries want a scheduler beside the optimizer. This one passes all it is asked to Pilot."""

    def __init__(self, optimizer: Pilot) -> None:
        self.optimizer: Pilot = optimizer
        self._step_count: Any = Uncounted()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def step(self, *_: Any, **__: Any) -> None:
        """Pilot has done it in its own step."""

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return self.optimizer._controller.step

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.steering_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_steering(state_dict)


Scheduler = PilotLR | PilotAsScheduler


def scheduler_of(optimizer: Optimizer, others: Iterable[Any] = ()) -> Scheduler | None:
    """Its one among `others`. A Pilot that has none gets a new one."""
    inner = innermost(optimizer)
    ours = (each for each in others if isinstance(each, Scheduler))
    found = next((each for each in ours if innermost(each.optimizer) is inner), None)
    return found or (PilotAsScheduler(inner) if isinstance(inner, Pilot) else None)


def new_scheduler(optimizer: Optimizer, options: dict[str, Any], cure: str) -> PilotLR:
    """`cure` says how to train with Pilot. PilotLR's `weight_decay` is a switch, not a number."""
    names: list[str] = [name for name in ("lr_scale", "keep_best") if name in options]
    names += ["weight_decay"] * (not isinstance(options.get("weight_decay", False), bool))
    if names:
        given = ", ".join(f"{name}={options[name]!r}" for name in names)
        raise UserError(f"Only Pilot takes {given}, and this run has PilotLR. {cure}")
    return PilotLR(optimizer, **options)


def hold_ending(scheduler: Scheduler) -> None:
    """A library saves after it evaluates, so `keep_best` must leave the weights until `end`."""
    if isinstance(scheduler.optimizer, Pilot):
        scheduler.optimizer.ends_itself = False


def end(scheduler: Scheduler, paused: bool) -> None:
    """When training is over. One that is `paused` before its plan's end is meant to be resumed."""
    goes_on = paused and scheduler.last_epoch < _NEAR_THE_END * (scheduler.total_steps or 0)
    if isinstance(scheduler.optimizer, Pilot) and not goes_on:
        scheduler.optimizer.finish()


def plan_for(scheduler: Scheduler, left: float) -> None:
    """Fit the plan to the steps that the library has left, as after some that GradScaler skips."""
    length = scheduler.last_epoch + left
    if 0 < left < math.inf and abs(length - (scheduler.total_steps or 0)) > _SLACK * left:
        scheduler.replan(int(length))


def tell_passes(scheduler: Scheduler, loader: Any, accumulation: int) -> None:
    """Before the first step. A stream of unknown length counts as not repeated."""
    try:
        batches = len(loader)
    except (TypeError, NotImplementedError):
        return
    if batches and not scheduler.last_epoch:
        scheduler.start_over(scheduler.total_steps, math.ceil(batches / accumulation))


def undo_stop(scheduler: Scheduler, length: int | None, stopped_early: bool) -> bool:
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
