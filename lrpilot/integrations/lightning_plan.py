"""Makes a scheduler's plan and a Lightning run end together.

The Trainer's estimate of its steps holds only while accumulation and the loader stay as they began.
Under manual optimization it counts batches.
"""

import math
import sys
from typing import Any

from lrpilot.integrations.common import Scheduler, plan_for

_MARKS = 20  # steps over which a pace is measured


def _steps_in_epochs(trainer: Any, epoch: int, batches_done: int) -> float:
    """From this point on. Under manual optimization these are batches."""
    batches, end = trainer.num_training_batches, max(1, trainer.max_epochs)
    if trainer.max_epochs == -1 or batches == math.inf:
        return math.inf
    starts = {0: trainer.accumulate_grad_batches}
    for callback in trainer.callbacks:
        if hasattr(callback, "get_accumulate_grad_batches"):
            starts = callback.scheduling
    steps = 0
    for start, size in sorted(starts.items(), reverse=True):
        in_epoch = math.ceil(batches / size)
        steps += in_epoch * max(0, end - max(start, epoch))
        if start <= epoch:
            return steps - (in_epoch if batches_done >= batches else batches_done // size)
        end = min(end, start)
    return steps


def steps_from(
    trainer: Any,
    epoch: int = 0,
    global_step: int = 0,
    batches_done: int = 0,
    per_batch: float = 1.0,
    share: float | None = None,
) -> float:
    """`share` is this optimizer's part of `max_steps`, which counts the steps of all together."""
    left = per_batch * _steps_in_epochs(trainer, epoch, batches_done)
    if trainer.max_steps > 0:
        left = min(left, (share or 1 / len(trainer.optimizers)) * (trainer.max_steps - global_step))
    return left if left == math.inf else math.ceil(round(left, 6))


class Pace:
    """Keeps a scheduler's length true, until somebody else changes its plan."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.planned = scheduler, scheduler.total_steps
        self.marks: list[list[int]] = []  # batches, all optimizers' steps, and this one's

    @property
    def follows(self) -> bool:
        return self.planned is not None and self.planned == self.scheduler.total_steps

    def after_batch(self, trainer: Any, index: int) -> None:
        taken, now = self.scheduler.last_epoch, (trainer.current_epoch, trainer.global_step)
        if not self.follows:
            return
        if trainer.lightning_module.automatic_optimization:
            left = steps_from(trainer, *now, index + 1)
        else:
            if taken == (self.marks[-1][2] if self.marks else 0):
                return
            mark = [trainer.fit_loop.epoch_loop.total_batch_idx, trainer.global_step, taken]
            self.marks = [*self.marks, mark][-_MARKS:]
            batches, steps, own = (new - old for old, new in zip(self.marks[0], mark, strict=True))
            if min(batches, steps) <= 0:
                return
            left = steps_from(trainer, *now, index + 1, own / batches, own / steps)
        plan_for(self.scheduler, left)
        self.planned = self.scheduler.total_steps

    def state(self) -> dict[str, Any]:
        return {"marks": self.marks, "follows": self.planned == self.scheduler.total_steps}

    def resume(self, marks: list[list[int]], follows: bool) -> None:
        self.marks, self.planned = marks, self.scheduler.total_steps if follows else None


def is_out_of_time(trainer: Any) -> bool:
    """A job that overruns its time limit is killed, and is meant to be resumed."""
    left = [each.time_remaining() for each in trainer.callbacks if hasattr(each, "time_remaining")]
    over = any(each is not None and each <= 0 for each in left)
    return bool(left) and trainer.strategy.broadcast(over)


class HeldStop:
    """Lightning puts off a stop until min_steps, whichever callback asks and whenever."""

    def __init__(self, trainer: Any, has_length: bool) -> None:
        self.own = trainer.min_steps, trainer.check_val_every_n_epoch
        self.holds, trainer.fit_loop.epoch_loop.min_steps = True, sys.maxsize
        self.has_length = has_length

    def _pauses(self, trainer: Any) -> bool:
        return self.has_length and is_out_of_time(trainer)

    def before_batch(self, trainer: Any, schedulers: list[Scheduler]) -> None:
        if self.holds and trainer.should_stop and not self._pauses(trainer):
            for scheduler in schedulers:
                scheduler.decay()

    def after_batch(self, trainer: Any, schedulers: list[Scheduler]) -> None:
        in_use = [scheduler for scheduler in schedulers if scheduler.last_epoch]
        if self.holds and in_use and all(scheduler.finished for scheduler in in_use):
            trainer.should_stop = True  # a resume in the middle of the decay has forgotten it
            self.release(trainer)
            if trainer.check_val_every_n_epoch:  # so that the decayed model is scored
                trainer.check_val_every_n_epoch = 1
        elif self.holds and (not schedulers or self._pauses(trainer)):
            self.release(trainer)

    def release(self, trainer: Any) -> None:
        trainer.fit_loop.epoch_loop.min_steps, trainer.check_val_every_n_epoch = self.own
        self.holds = False
