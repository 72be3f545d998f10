"""Lowers the level when the training loss goes on falling and the validation loss does not."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

BRAKE = 7.0
_STEPS = 12  # the fewest whose mean stands for the training loss
_LEAST_FIT, _ERRORS = 0.1, 2.5  # a fall of its log must exceed both; the second in standard errors
_OVERFITS, _RECOVERS = 0.1, 0.5  # the shares of that fall that the validation loss follows
_LEAST_GAIN = 0.03


@dataclass
class OverfitBrake:
    """Only changes of logs count, since the two losses may be in different units."""

    ceiling: float = math.inf  # on the level
    pending: float | None = None  # a validation loss that no decision has seen
    recent: list[float] = field(default_factory=list)  # training losses
    # Where both last fell: logs of the validation and the training loss, and the second's error.
    anchor: list[float] | None = None

    def update(self, window: Sequence[float], level: float, past_warmup: bool) -> None:
        """Before each decision, with the training losses since the last."""
        finite = [loss for loss in window if math.isfinite(loss)]
        losses = [*self.recent, *finite][-max(len(finite), _STEPS) :]
        self.recent, latest, self.pending = losses[-_STEPS:], self.pending, None
        if latest is None or not 0 < latest < math.inf or len(losses) < _STEPS:
            return
        if (mean := statistics.fmean(losses)) <= 0:
            return
        jumps = statistics.fmean(abs(b - a) for a, b in itertools.pairwise(losses))
        validation, training = math.log(latest), math.log(mean)
        error = jumps / mean / math.sqrt(len(losses))
        # Before the level has been found, a ceiling could end a run that has learned nothing.
        if self.anchor is not None and past_warmup:
            gain, fit = self.anchor[0] - validation, self.anchor[1] - training
            clear = fit > max(_LEAST_FIT, _ERRORS * math.hypot(error, self.anchor[2]))
            if clear and gain < _OVERFITS * fit:
                self.ceiling = level / BRAKE
                self.anchor = [min(validation, self.anchor[0]), training, error]
                return
            if gain > max(_LEAST_GAIN, _RECOVERS * fit):
                self.ceiling = math.inf
        if self.anchor is None or validation < self.anchor[0]:
            self.anchor = [validation, training, error]
