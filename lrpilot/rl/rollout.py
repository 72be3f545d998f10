"""What an agent saw and did, kept so that the LSTM can be replayed over it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rollout:
    """`inputs[t + 1]` always follows from step t, also where that step ends an episode.

    The step after an end only resets the environment. It is not `valid`, and is never learned from.
    """

    inputs: Tensor  # [T + 1, N, observations], normalised
    fresh: Tensor  # [T + 1, N]: the LSTM forgets before this input
    state: Tensor  # [2, N, hidden]: the LSTM before the first input
    choices: Tensor  # [T, N] or [T, N, actions]
    rewards: Tensor  # [T, N], and so are the rest
    valid: Tensor
    terminated: Tensor
    truncated: Tensor

    def columns(self, index: Tensor) -> "Rollout":
        """Some of the environments, each whole, so that their LSTM states replay exactly."""
        return Rollout(*(getattr(self, f.name)[:, index] for f in dataclasses.fields(self)))


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """Join along N. Shorter ones are padded with steps that are not valid."""
    parts = []
    for field in dataclasses.fields(Rollout):
        tensors = [getattr(rollout, field.name) for rollout in rollouts]
        longest = max(len(tensor) for tensor in tensors)
        padded = [torch.cat([t, t.new_zeros(longest - len(t), *t.shape[1:])]) for t in tensors]
        parts.append(torch.cat(padded, dim=1))
    return Rollout(*parts)
