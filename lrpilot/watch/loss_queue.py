"""Brings a loop's losses to the host without stalling the device."""

from collections import deque

import torch
from torch import Tensor

# A GPU's loss is read this many steps later, when its copy has long arrived. The lag is fixed, and
# not "whenever it is ready", so that all ranks and all repeats act on the same step.
_LAG = 3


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
