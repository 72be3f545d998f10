"""The base schedule, and how it bends when a run's length is unknown or changes."""

from dataclasses import dataclass

WARMUP_SHARE = 0.1
# A run without an end starts like one of OPEN_STEPS. Once it has made OPEN_DECISIONS of that run's
# decisions, its horizon recedes, so the controller stays at a point of the run that it has met.
OPEN_STEPS = 500
OPEN_DECISIONS = 0.5


def warmup_and_decay(step: int, total_steps: int) -> float:
    """The base schedule: linear up to 1 over a tenth of the run, then linear towards 0."""
    warmup = max(1, round(WARMUP_SHARE * total_steps))
    return min((step + 1) / warmup, (total_steps - step) / (total_steps - warmup + 1))


@dataclass
class Timetable:
    """As it is built, it gives `warmup_and_decay`. A `flat` one has no schedule but a decay."""

    open_ended: bool = False
    flat: bool = False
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
        return warmup_and_decay(step - self.waited, total_steps - self.waited)

    def bend(self, step: int, height: float, total_steps: int, decay: bool) -> None:
        """From `height`, climb to the schedule of the new length, or else fall to its end."""
        self.turn, self.height = step, height
        taken, length = step - self.waited, total_steps - self.waited
        above = taken >= WARMUP_SHARE * length and height > self._planned(step, total_steps)
        self.decaying = taken > 0 and not self.open_ended and (decay or above)
        self.ramp = round(WARMUP_SHARE * (total_steps - step)) if taken else 0
