"""Exploration that is drawn once and held, for a whole episode or for a stretch of it.

Noise drawn afresh at each decision averages out within a run, so the final loss says almost nothing
about it. Here each action is shifted by a random mix of a few shapes over the run's time. A stretch
is then one Gaussian choice of that mix, and that choice is what the update learns from.
"""

from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from lrpilot.control.controls import ACTIONS, CONTROLS, LEVEL_STEP_NOISE
from lrpilot.control.rules import ALL_FEATURES, SHAPES
from lrpilot.control.schedule import stretch_at

_RIDGE = 1e-3  # an episode that ends at once shows too little of the shapes to tell them apart
_SHARED = 0.7  # of the variance of a stretch's noise, with the episode's other stretches


def spreads(parts: Collection[str]) -> Tensor:
    """[shapes, actions] standard deviations, in the units of the actor's outputs."""
    table = torch.zeros(len(SHAPES), len(ACTIONS))
    table[0, 0] = LEVEL_STEP_NOISE * ("level" in parts)
    for name, control in CONTROLS.items():
        for part in parts:
            for shape, std in control.noise.get(part, {}).items():
                table[SHAPES.index(shape), ACTIONS.index(name)] = std / control.span
    return table


def _orthogonal(size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        turn = np.linalg.qr(rng.standard_normal((size, size)))[0]
        yield from turn * rng.choice([-1, 1], size) * np.sqrt(size)


class HeldNoise:
    """Episodes come in mirrored pairs: between the two, the harm that any noise does cancels.

    Successive pairs are orthogonal, so each one asks something new. With several `stretches`, a
    step over each takes the place of the shapes. `shapes` are always the actor's [..., SHAPES].
    """

    def __init__(self, std: Tensor, rng: np.random.Generator, stretches: int = 1) -> None:
        self.stretches = stretches
        self.std = std if stretches == 1 else std.amax(0).expand(stretches, -1)
        shared = _SHARED * (stretches > 1)
        self._carry = torch.linalg.cholesky(shared + (1 - shared) * torch.eye(len(self.std)))
        size = int((self.std > 0).sum()) // stretches
        self._directions = [_orthogonal(size, rng) for _ in range(stretches)]

    def draw(self, episodes: int) -> Tensor:
        """[episodes, shapes or stretches, actions]"""
        units = torch.zeros(episodes, *self.std.shape)
        for unit in units[::2]:
            unit[self.std > 0] = torch.tensor(
                np.concatenate([*map(next, self._directions)])
            ).float()
        units[1::2] = -units[:-1:2]
        return self.std * (self._carry @ units)

    def stretch(self, shapes: Tensor) -> Tensor:
        """The one that each decision belongs to."""
        progress = (shapes[..., SHAPES.index("tilt")].numpy() + 1) / 2
        return torch.as_tensor(stretch_at(progress, self.stretches))

    def _basis(self, shapes: Tensor) -> Tensor:
        return shapes if self.stretches == 1 else torch.eye(self.stretches)[self.stretch(shapes)]

    def shifts(self, shapes: Tensor, mixes: Tensor) -> Tensor:
        """[N, actions] at one decision."""
        return torch.einsum("ns,nsa->na", self._basis(shapes), mixes)

    def log_probs(self, shapes: Tensor, shifts: Tensor, valid: Tensor) -> Tensor:
        """[T, N]: up to a constant, the log density of each step's stretch, given the earlier ones.

        It is that of the mixes which best explain the [T, N, actions] choices less the outputs.
        """
        basis = (self._basis(shapes) * valid[..., None]).transpose(0, 1)
        gram = basis.mT @ basis + _RIDGE * torch.eye(basis.shape[2])
        mixes = torch.linalg.solve(gram, basis.mT @ shifts.transpose(0, 1))
        scaled = mixes / self.std.where(self.std > 0, torch.inf)
        squares = torch.linalg.solve_triangular(self._carry, scaled, upper=False).square()
        by_stretch = squares.reshape(len(squares), self.stretches, -1).sum(dim=2)
        return -0.5 * by_stretch.T.gather(0, self.stretch(shapes))


def in_effect(inputs: Tensor, valid: Tensor) -> Tensor:
    """[N, actions]: false for a control that an episode's [T, N, features] show no sign of.

    Such a control has not moved the reward, so learning from its noise would only add variance.
    """
    shown = ((inputs != 0) & valid[..., None]).any(dim=0)
    signs = [CONTROLS[name].shown_by if name in CONTROLS else "constant" for name in ACTIONS]
    return shown[:, list(map(ALL_FEATURES.index, signs))]
