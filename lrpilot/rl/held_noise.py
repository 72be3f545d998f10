"""Exploration that is drawn once and held for an episode.

Noise drawn afresh at each decision averages out within a run, so the final loss says almost nothing
about it. Here each action is shifted by a random mix of a few shapes over the run's time. The
episode is then one Gaussian choice of that mix, and that choice is what the update learns from.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from lrpilot.control.controls import ACTIONS, CONTROLS
from lrpilot.control.features import ALL_FEATURES, SHAPES

_RIDGE = 1e-3  # an episode that ends at once shows too little of the shapes to tell them apart


def spreads(parts: Collection[str]) -> Tensor:
    """[shapes, actions] standard deviations, in the units of the actor's outputs."""
    table = torch.zeros(len(SHAPES), len(ACTIONS))
    for name, control in CONTROLS.items():
        for part in parts:
            for shape, std in control.noise.get(part, {}).items():
                table[SHAPES.index(shape), ACTIONS.index(name)] = std / control.span
    return table


class HeldNoise:
    """Episodes come in mirrored pairs: between the two, the harm that any noise does cancels.

    Successive pairs are orthogonal, so each one asks something new.
    """

    def __init__(self, std: Tensor, rng: np.random.Generator) -> None:
        self.std, self.rng = std.numpy(), rng
        self.directions: list[np.ndarray] = []

    def draw(self, episodes: int) -> np.ndarray:
        """[episodes, shapes, actions]"""
        used, mixes = self.std > 0, np.zeros((episodes, *self.std.shape), np.float32)
        for mix in mixes[::2]:
            if not self.directions:
                size = int(used.sum())
                turn = np.linalg.qr(self.rng.standard_normal((size, size)))[0]
                self.directions = list(turn * self.rng.choice([-1, 1], size) * np.sqrt(size))
            mix[used] = self.std[used] * self.directions.pop()
        mixes[1::2] = -mixes[:-1:2]
        return mixes


def in_effect(inputs: Tensor, valid: Tensor) -> Tensor:
    """[N, actions]: false for a control that an episode's [T, N, features] show no sign of.

    Such a control has not moved the reward, so learning from its noise would only add variance.
    """
    shown = ((inputs != 0) & valid[..., None]).any(dim=0)
    signs = [CONTROLS[name].shown_by if name in CONTROLS else "constant" for name in ACTIONS]
    return shown[:, list(map(ALL_FEATURES.index, signs))]


def held_log_probs(shapes: Tensor, shifts: Tensor, valid: Tensor, std: Tensor) -> Tensor:
    """[N] log densities, up to a constant, of the mixes that best explain the shifts.

    `shapes` are [T, N, shapes], and `shifts` are the choices less the outputs, [T, N, actions].
    """
    basis = (shapes * valid[..., None]).transpose(0, 1)
    gram = basis.mT @ basis + _RIDGE * torch.eye(basis.shape[2])
    mixes = torch.linalg.solve(gram, basis.mT @ shifts.transpose(0, 1))
    return -0.5 * (mixes[:, std > 0] / std[std > 0]).square().sum(dim=1)
