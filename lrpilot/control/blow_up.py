"""Watches the training loss for a blow-up."""

import math
from dataclasses import dataclass

_FIRST_LOSSES, _WILD = 8, 30.0  # no patience is shown to a loss of this many times the mean
_NOISY, _NOISY_STREAK = 0.2, 5  # a mean deviation over the mean; the streak that is then needed
_SUDDEN, _FADING = 4.0, 0.99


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

    def rings(self, loss: float) -> bool:
        finite = math.isfinite(loss)
        if self.first is None:
            if finite and loss:  # a loss that starts at 0 has yet to be switched on
                self.first = self.mean = loss
            return False
        # Spikes in a loss that is nearly zero are ordinary, so half the first loss is a floor.
        limit = max(self.mean + 2 * abs(self.mean) + 4 * self.deviation, self.first / 2)
        tame = self.patient and finite and loss < _WILD * abs(self.mean)
        if finite and (loss <= limit or (tame and self.usual < _FIRST_LOSSES)):
            self.streak, self.usual = 0, self.usual + 1
            self.highest = max(loss, _FADING * self.highest)
            share = max(0.1, 1 / (1 + self.usual)) if self.patient else 0.1
            self.deviation += share * (abs(loss - self.mean) - self.deviation)
            self.mean += share * (loss - self.mean)
            return False
        self.streak += 1
        noisy = tame and self.deviation > _NOISY * abs(self.mean)
        known = finite and self.usual >= _FIRST_LOSSES
        at_once = self.sudden and known and loss > _SUDDEN * max(self.highest, self.first) > 0
        if self.streak < (_NOISY_STREAK if noisy else 2) and not at_once:
            return False
        self.highest = max(self.highest, loss if finite else 0.0)
        self.streak, self.mean = 0, loss if finite else self.mean  # ring again only if it worsens
        return True
