"""The weights that are worth keeping: a running average, or those that validated best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrpilot.optim.shards import is_sharded, local_part

Slots = list[tuple[Tensor, dict[str, Any]]]  # each tensor, with the state that holds its copies

_WINDOW, _LAST_WINDOW = 0.1, 0.03  # of the steps so far; at the run's end, where the rate is low
_LEAST_WINDOW, _SAMPLES = 10, 8


@dataclass
class Keeper:
    averaged_at: int = 0  # steps
    best_at: int = 0
    best_loss: float = math.inf
    validated_at: int = 0
    misses: int = 0  # validations since the best

    def take_share(self, step: int, left: float) -> float:
        """That of the present weights in the average; 0 at most steps. `left` are to come."""
        window = min(max(_LEAST_WINDOW, _WINDOW * step), max(1.0, left, _LAST_WINDOW * step))
        if (gap := step - self.averaged_at) < window // _SAMPLES and left:
            return 0.0
        self.averaged_at = step
        return min(gap, max(1, window // _SAMPLES)) / window

    def validate(self, slots: Slots, step: int, loss: float) -> None:
        self.validated_at = step
        if not loss <= self.best_loss or math.isinf(loss):
            self.misses += 1
            return
        self.best_at, self.best_loss, self.misses = step, loss, 0
        for tensor, state in slots:
            place = tensor.device if is_sharded(tensor) else "cpu"
            state["best"] = tensor.detach().to(place, copy=True)

    def prefers_best(self, step: int) -> bool:
        """To weights that nobody has scored. One miss may be the noise of a rate that was high."""
        since = (step - self.validated_at) / max(1, step)
        settled = (self.misses > 1 and since < 0.5) or (self.misses > 0 and since < 0.05)
        return settled and math.isfinite(self.best_loss)


def _pairs(slots: Slots, key: str) -> Iterator[tuple[Tensor, Tensor]]:
    return ((local_part(t.detach()), local_part(state[key])) for t, state in slots if key in state)


def average(weights: Slots, statistics: Slots, share: float) -> None:
    """Norms' running statistics are averaged alike, so that they fit the averaged weights."""
    for now, mean in _pairs(weights, "average"):
        mean.lerp_(now, share)
    for now, mean in _pairs(statistics, "average"):
        # One batch with a NaN would leave it there for good, though its step was skipped.
        mean.lerp_(now.copy_(now.where(now.isfinite(), mean)), share)


@torch.no_grad()
def restore(slots: Slots, key: str) -> None:
    """From the "average" or the "best". The average goes on from there."""
    for now, kept in _pairs(slots, key):
        now.copy_(kept)
    for now, mean in _pairs(slots, "average"):
        mean.copy_(now)
