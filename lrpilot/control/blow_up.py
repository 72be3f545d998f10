"""Watches the training loss for a blow-up."""

import math
from dataclasses import dataclass

_FIRST_LOSSES, _WILD = 8, 30.0  # no patience is shown to a loss of this many times the mean
_NOISY, _NOISY_STREAK = 0.2, 5  # a mean deviation over the mean; the streak that is then needed
_SUDDEN, _FADING = 4.0, 0.99
_JUMP, _JITTERS, _FIRST_JITTERS = 3.0, 6.0, 4


@dataclass
class BlowUpAlarm:
    """Rings at the second loss in a row that is not finite, or far above the recent ones.

    At batch 1 two high losses in a row are ordinary. A `patient` alarm first learns the losses'
    spread, and where that is wide it waits for a longer streak.
    """

    first: float | None = None
    mean: float = 0.0
    deviation: float = 0.0
    streak: int = 0
    patient: bool = False
    sudden: bool = False  # for SGD, which goes from a high loss to NaN in two steps
    highest: float = 0.0  # of the usual losses, fading
    usual: int = 0  # losses so far that raised no alarm
    bounded: bool = False  # a saturated network comes back from a spike by itself
    last: float = 0.0
    jitter: float = 0.0  # the mean change in the log of the loss, from one step to the next
    rise: float = 1.0  # of the loss that it last rang at

    def _sudden_rise(self, loss: float) -> float:
        """How far this loss has risen, if that is enough by itself, and otherwise 1."""
        last, self.last = self.last, loss if 0 < loss < math.inf else 0.0
        if not (self.sudden and self.last and self.first):
            return 1.0
        jump, jitter = loss / (last or loss), self.jitter
        self.jitter += max(0.1, 1 / max(1, self.usual)) * (abs(math.log(jump)) - jitter)
        sharp = math.log(jump) > max(math.log(_JUMP), _JITTERS * jitter)
        if sharp and not self.bounded and self.usual >= _FIRST_JITTERS and loss > self.first:
            return jump
        if self.usual >= _FIRST_LOSSES and loss > _SUDDEN * max(self.highest, self.first) > 0:
            return max(2.0, jump)
        return 1.0

    def rings(self, loss: float) -> bool:
        finite = math.isfinite(loss)
        if self.first is None:
            if finite and loss:  # a loss that starts at 0 has yet to be switched on
                self.first = self.mean = loss
            return False
        # Spikes in a loss that is nearly zero are ordinary, so half the first loss is a floor.
        limit = max(self.mean + 2 * abs(self.mean) + 4 * self.deviation, self.first / 2)
        tame = self.patient and finite and loss < _WILD * abs(self.mean)
        rise = self._sudden_rise(loss)
        if finite and rise == 1 and (loss <= limit or (tame and self.usual < _FIRST_LOSSES)):
            self.streak, self.usual = 0, self.usual + 1
            self.highest = max(loss, _FADING * self.highest)
            share = max(0.1, 1 / (1 + self.usual)) if self.patient else 0.1
            self.deviation += share * (abs(loss - self.mean) - self.deviation)
            self.mean += share * (loss - self.mean)
            return False
        self.streak += 1
        noisy = tame and self.deviation > _NOISY * abs(self.mean)
        if self.streak < (_NOISY_STREAK if noisy else 2) and rise == 1:
            return False
        self.rise, self.highest = rise, max(self.highest, loss if finite else 0.0)
        self.streak, self.mean = 0, loss if finite else self.mean  # ring again only if it worsens
        return True
