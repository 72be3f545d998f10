"""The base schedule, and how it bends when a run's length is unknown or changes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

WARMUP_SHARE = 0.1
# A run without an end starts like one of OPEN_STEPS. Once it has made OPEN_DECISIONS of that run's
# decisions, its horizon recedes, so the controller stays at a point of the run that it has met.
OPEN_STEPS = 500
OPEN_DECISIONS = 0.5
# A long run may be stopped at any time, so it starts like one of PROMPT_STEPS. At PROMPT_PROGRESS
# of that run its shape holds, until its own warm-up passes it.
PROMPT_STEPS = 1200
PROMPT_PROGRESS = 0.04


def warmup_and_decay(step: int, total_steps: int) -> float:
    """The base schedule: linear up to 1 over a tenth of the run, then linear towards 0."""
    warmup = max(1, round(WARMUP_SHARE * total_steps))
    return min((step + 1) / warmup, (total_steps - step) / (total_steps - warmup + 1))


def stretch_at(progress: Any, stretches: int) -> np.ndarray:
    """Which of a run's equal stretches begins at or before this share of it."""
    return (np.asarray(progress) * stretches + 1e-5).astype(np.int64).clip(0, stretches - 1)


@dataclass
class Timetable:
    """As it is built, it gives `warmup_and_decay`. A `flat` one has no schedule but a decay."""

    open_ended: bool = False
    flat: bool = False
    prompt: bool = False  # see PROMPT_STEPS
    waited: int = 0  # steps without a gradient, which are no part of the plan
    turn: int = 0  # the step at which the plan last changed
    height: float = 0.0  # the shape just before the turn
    ramp: int = 0  # steps from the turn until the new plan is met
    decaying: bool = False  # straight from the turn to the end

    def shape(self, step: int, total_steps: int) -> float:
        if self.decaying:
            return self.height * (total_steps - step) / (total_steps - self.turn + 1)
        planned = self._planned(step, total_steps)
        if step >= self.turn + self.ramp:
            return planned
        share = (step + 1 - self.turn) / self.ramp
        return min(planned, self.height + share * (planned - self.height))

    def _planned(self, step: int, total_steps: int) -> float:
        if self.flat:
            return 1.0
        if self.open_ended:
            plateau = round(OPEN_DECISIONS**2 * OPEN_STEPS)
            return warmup_and_decay(min(step - self.waited, plateau), OPEN_STEPS)
        taken, length = step - self.waited, total_steps - self.waited
        shape = warmup_and_decay(taken, length)
        if self.hurries(length) and taken < WARMUP_SHARE * length:
            return max(shape, min((taken + 1) / PROMPT_STEPS, PROMPT_PROGRESS) / WARMUP_SHARE)
        return shape

    def hurries(self, length: int) -> bool:
        return self.prompt and not self.open_ended and length > PROMPT_STEPS

    def bend(self, step: int, height: float, total_steps: int, decay: bool) -> None:
        """From `height`, climb to the schedule of the new length, or else fall to its end."""
        self.turn, self.height = step, height
        taken, length = step - self.waited, total_steps - self.waited
        above = taken >= WARMUP_SHARE * length and height > self._planned(step, total_steps)
        self.decaying = taken > 0 and not self.open_ended and (decay or above)
        self.ramp = round(WARMUP_SHARE * (total_steps - step)) if taken else 0
