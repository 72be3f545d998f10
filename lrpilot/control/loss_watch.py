"""Brings a loop's losses to the host without stalling the device, and watches for a blow-up."""

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

# A GPU's loss is read this many steps later, when its copy has long arrived. The lag is fixed, and
# not "whenever it is ready", so that all ranks and all repeats act on the same step.
_LAG = 3
_FIRST_LOSSES, _WILD = 8, 30.0  # no patience is shown to a loss of this many times the mean
_NOISY, _NOISY_STREAK = 0.2, 5  # a mean deviation over the mean; the streak that is then needed


class LossQueue:
    def __init__(self) -> None:
        self.waiting: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self.lag = 0

    def push(self, loss: Tensor) -> None:
        """A loss, or a sum of losses and their count. A count of 0 gives no loss."""
        arrived = None
        if loss.is_cuda:
            self.lag, arrived, stream = (
                _LAG,
                torch.cuda.Event(),
                torch.cuda.current_stream(loss.device),
            )
            loss = loss.to("cpu", non_blocking=True)
            arrived.record(stream)
        self.waiting.append((loss.cpu(), arrived))

    def pop(self, everything: bool) -> list[float]:
        count = len(self.waiting) - (0 if everything else self.lag)
        return [loss for _ in range(count) for loss in _read(*self.waiting.popleft())]

    def peek(self) -> list[float]:
        return [loss for entry in self.waiting for loss in _read(*entry)]


def _read(loss: Tensor, arrived: torch.cuda.Event | None) -> list[float]:
    if arrived is not None and not arrived.query():
        arrived.synchronize()
    total, count = loss.numpy().tolist() if loss.dim() else (float(loss.numpy()), 1)
    return [total / count] if count else []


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
            share = max(0.1, 1 / (1 + self.usual)) if self.patient else 0.1
            self.deviation += share * (abs(loss - self.mean) - self.deviation)
            self.mean += share * (loss - self.mean)
            return False
        self.streak += 1
        noisy = tame and self.deviation > _NOISY * abs(self.mean)
        if self.streak < (_NOISY_STREAK if noisy else 2):
            return False
        self.streak, self.mean = 0, loss if finite else self.mean  # ring again only if it worsens
        return True
