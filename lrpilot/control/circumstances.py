"""Features that tell kinds of run apart: pretrained or fresh, noisy or exact, dense or sparse.

The actor takes them unscaled, so each is of order 1. docs/environments.md gives the reasons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WEIGHT_FEATURES = (
    "weight_tails",
    "zero_start_share",
    "log_matrix_size",
    "touched_share",
    "lasting_share",
    "gradient_agreement",
    "step_over_gradient",
    "reach",
)
VALIDATION_FEATURES = ("has_validation", "validation_over_best", "validation_gap")
_TINY = 1e-30


def _rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=axis))


@dataclass
class WeightFeatures:
    """Arrays are [layers, coordinates]."""

    gradient: np.ndarray | None = None  # at the last decision
    step_per_rate: float | None = None  # of the weights that last had a gradient
    size: float = 0.0  # of a typical weight; 0 if all began at 0, and so give no scale

    def reach(self, level: float) -> float:
        """The share of their size by which one step at this level moves the weights that learn."""
        return level * (self.step_per_rate or 0.0) / self.size if self.size else 0.0

    def update(
        self,
        sample: np.ndarray,
        weights_per_sample: np.ndarray,
        *,
        start: np.ndarray,
        seen: np.ndarray,
        rates: np.ndarray,
        level: float,
        adaptive: bool,
    ) -> list[float]:
        """`rates` are those of the sampled step, by layer. `seen` marks who has had a gradient."""
        weight, after, gradient = np.nan_to_num(sample, posinf=0.0, neginf=0.0).astype(np.float64)
        step, live = (after - weight) / rates[:, None], gradient != 0
        if live.any() and step[live].any():
            self.step_per_rate = float(_rms(step[live]))
        elif self.step_per_rate is None and adaptive:
            self.step_per_rate = 1.0  # as for Adam, until the sample catches a row that learns
        sizes = _rms(start, axis=1)
        self.size = float(_rms(weight, axis=1).mean()) if sizes.any() else 0.0

        kurtosis = ((start[sizes > 0] / sizes[sizes > 0, None]) ** 4).mean(axis=1)
        tails = math.log(np.median(kurtosis) / 3) if len(kurtosis) else 0.0
        fits = self.gradient is not None and self.gradient.shape == gradient.shape
        earlier, self.gradient = self.gradient if fits else 0 * gradient, gradient
        assert earlier is not None
        lengths = _rms(gradient, axis=1) * _rms(earlier, axis=1)
        agreement = ((gradient * earlier).mean(axis=1) / (lengths + _TINY)).mean()
        pull = float(_rms(gradient[live])) if live.any() and not adaptive else 0.0
        return [
            2 * min(tails, 1.0),
            2 * float((sizes == 0).mean()),
            # Capped near the largest networks that a controller has been fitted to.
            math.log(min(np.median(weights_per_sample), 3000) / 10) / 2,
            2 * (float(seen.mean()) - 1),
            2 * (float((weight != start)[seen].mean()) - 1 if seen.any() else -1),
            math.asinh(agreement / 0.2),
            min(max(math.log((self.step_per_rate or pull) / pull), -4), 4) / 2 if pull else 0.0,
            math.log(min(self.reach(level), 10.0) / 0.01 + 0.01) / 2,
        ]


@dataclass
class ValidationFeatures:
    """Only changes count, since the validation loss may be in other units than the training one."""

    latest: float | None = None
    best: float = math.inf
    first_gap: float | None = None
    gap: float = 0.0

    def update(self, validations: Sequence[float], log_train_loss: float) -> list[float]:
        if validations and 0 < validations[-1] < math.inf and validations[-1] != self.latest:
            self.latest, self.best = validations[-1], min(self.best, validations[-1])
            self.gap = math.log(self.latest) - log_train_loss
            self.first_gap = self.gap if self.first_gap is None else self.first_gap
        if self.latest is None or self.first_gap is None:
            return [0.0] * len(VALIDATION_FEATURES)
        over_best, growth = math.log(self.latest / self.best), self.gap - self.first_gap
        return [1.0, math.asinh(over_best / 0.05), math.asinh(growth / 0.3)]
