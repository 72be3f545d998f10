"""A copy of the policy that lags behind it, against which its progress is measured."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_SHARE = 0.05  # of the way to the policy, at each of a worker's updates


class Trail:
    def __init__(self, model: nn.Module, workers: int) -> None:
        self.model: Any = copy.deepcopy(model)
        self.workers, self.lag = workers, 0.0  # in this worker's updates

    def gain_rate(self, returns: Tensor, log_ratios: Tensor) -> Tensor:
        """The return that an update has gained of late, judged by a group that is new to both.

        Both are [N]. The ratios are of the episodes' probabilities, now over under the copy.
        It leans low: the policy's own jitter always looks like a step too far.
        """
        return ((returns - returns.mean()) * log_ratios).mean() / (max(self.lag, 1) * self.workers)

    @torch.no_grad()
    def follow(self, model: nn.Module) -> None:
        torch._foreach_lerp_(list(self.model.parameters()), list(model.parameters()), _SHARE)
        self.lag = (1 - _SHARE) * self.lag + 1
