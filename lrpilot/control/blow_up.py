"""Tells a blow-up, which is damage done by the optimizer's own steps, from any other high loss.

The new gradient says how much of the loss would go if the recent steps were undone. After a change
of loss or of task, and for a hard batch, that is little.
"""

import math
from dataclasses import dataclass

from lrpilot.control.band import STEP_MEMORY, Measure

_MEMORY = 0.9
_OWN_SHARE = 0.5  # of the rise


@dataclass
class BlowUpAlarm:
    """Rings at the second loss in a row that the steps have raised far above the recent ones."""

    first: float | None = None
    mean: float = 0.0
    deviation: float = 0.0
    streak: int = 0
    not_finite: int = 0  # losses in a row

    def rings(self, measure: Measure) -> bool:
        """A slope that is not measured blames the steps. An infinite one is proof by itself."""
        loss, _, slope, clipping = measure
        if loss is None:
            return False
        self.not_finite = 0 if math.isfinite(loss) else self.not_finite + 1
        if self.not_finite:
            return False
        if self.first is None:
            if loss:  # a loss that starts at 0 has yet to be switched on
                self.first = self.mean = loss
            return False
        # Spikes in a loss that is nearly zero are ordinary, so half the first loss is a floor.
        limit = max(self.mean + 2 * abs(self.mean) + 4 * self.deviation, self.first / 2)
        caused = math.inf if slope is None else STEP_MEMORY * slope * (clipping or 1.0)
        if loss > limit and caused > _OWN_SHARE * (loss - self.mean):
            self.streak += 1
        else:
            self.streak = 0
            self.deviation += (1 - _MEMORY) * (abs(loss - self.mean) - self.deviation)
            self.mean += (1 - _MEMORY) * (loss - self.mean)
        if self.streak < 2 and slope != math.inf:
            return False
        self.streak, self.mean = 0, loss  # ring again only if it worsens
        return True
