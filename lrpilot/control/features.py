"""The tables of features, and those that come from a run's losses and its network's shapes.

All are unitless, and none is the rate itself: a controller that sees the rate memorises the best
one of its training tasks. A feature that a run cannot supply is 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.controls import ROLES

Features = dict[str, float]

NETWORK_FEATURES = ("kernel_share", "log_matrices")
# What `controls="level"` observes, in this order. An actor standardises these, and no others.
LEVEL_FEATURES = (
    "progress",
    "decision_share",
    "log_run_length",
    "log_window",
    "last_action",
    "adaptive_optimizer",
    "loss_over_first",
    "loss_change",
    "loss_over_best",
    "loss_trend",
    "loss_noise",
    "loss_peak",
    "step_over_weight",
    "step_over_weight_pooled",
    "step_over_weight_output",
    "step_effect_on_loss",
    "step_over_rate",
    "step_along_gradient",
    "slope_cosine",
    "slope_cosine_output",
    "slope_over_loss",
    "turn_cosine",
    "outward_cosine",
    "straightness",
    "distance_from_start",
    "weight_growth",
    "gradient_over_first",
    "gradient_change",
    "live_share",
    *NETWORK_FEATURES,
)
SHAPES = ("constant", "tilt", "bow")  # over the run's time
# The level's features of length and size stop growing at those of the family. These never do.
SCALE_FEATURES = ("length", "window", "size")
# What `controls="all"` observes. A checkpoint names those that it reads, so rows may be added
# anywhere after the level's. Each must be of order 1.
ALL_FEATURES = (
    *LEVEL_FEATURES,
    *SHAPES,
    "own_momentum",
    "has_roles",
    *(f"{role}_{name}" for role in ROLES for name in ("step", "slope")),
    "weight_tails",
    "zero_start_share",
    "log_matrix_size",
    "touched_share",
    "lasting_share",
    "gradient_agreement",
    "step_over_gradient",
    "reach",
    "has_validation",
    "validation_over_best",
    "validation_gap",
    "steers_decay",
    "log_passes",
    "log_passes_done",
    *SCALE_FEATURES,
)
TINY = 1e-30


def network_features(shapes: Sequence[Sequence[int]]) -> list[float]:
    """What kind of network has these weights: steps that suit a convnet can ruin a transformer."""
    kernels = [len(shape) > 2 for shape in shapes if len(shape) > 1] or [False]
    # Capped near the family's deepest networks: further out, it would be a guess.
    return [sum(kernels) / len(kernels), math.log(min(len(kernels), 32))]


@dataclass
class LossFeatures:
    first: float | None = None
    last: float = 0.0
    mean: float = 0.0
    log_mean: float = 0.0
    log_best: float = 0.0

    @property
    def scale(self) -> float:
        """The size of a typical loss now."""
        return 1.0 if self.first is None else abs(self.mean) + 1e-3 * abs(self.first) + TINY

    def _log(self, loss: float) -> float:
        """The log of a loss over the first one, carried smoothly through zero and below."""
        assert self.first is not None
        unit = 1e-4 * abs(self.first) + TINY
        return math.asinh(loss / unit) - math.asinh(self.first / unit)

    def update(self, window: Sequence[float]) -> Features:
        losses = [loss for loss in window if math.isfinite(loss)]
        if not losses:
            return {"loss_over_first": self.log_mean}
        if self.first is None:
            self.first = self.last = losses[0]
        series = np.array([self.last, *losses])
        self.last, self.mean = losses[-1], float(series[1:].mean())
        log_mean = self._log(self.mean)
        change, self.log_mean = log_mean - self.log_mean, log_mean
        above_best = log_mean - self.log_best
        self.log_best = min(self.log_best, log_mean)
        half = len(series) // 2
        trend = (series[half:].mean() - series[:half].mean()) / self.scale
        noise = np.abs(np.diff(series)).mean() / self.scale
        return {
            "loss_over_first": math.asinh(log_mean / 0.3),
            "loss_change": math.asinh(change / 0.03),
            "loss_over_best": math.asinh(above_best / 0.03),
            "loss_trend": math.asinh(trend / 0.03),
            "loss_noise": math.log(noise + 3e-3),
            "loss_peak": math.asinh((self._log(max(losses)) - log_mean) / 0.1),
        }


@dataclass
class ValidationFeatures:
    """Only changes count, since the validation loss may be in other units than the training one."""

    latest: float | None = None
    best: float = math.inf
    first_gap: float | None = None
    gap: float = 0.0

    def update(self, validations: Sequence[float], log_train_loss: float) -> Features:
        if validations and 0 < validations[-1] < math.inf and validations[-1] != self.latest:
            self.latest, self.best = validations[-1], min(self.best, validations[-1])
            self.gap = math.log(self.latest) - log_train_loss
            self.first_gap = self.gap if self.first_gap is None else self.first_gap
        if self.latest is None or self.first_gap is None:
            return {}
        return {
            "has_validation": 1.0,
            "validation_over_best": math.asinh(math.log(self.latest / self.best) / 0.05),
            "validation_gap": math.asinh((self.gap - self.first_gap) / 0.3),
        }
