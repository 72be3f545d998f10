"""Unitless features of a training run, from its losses and a sample of its weights.

None of them is the rate itself: a controller that sees the rate memorises the best one of its
training tasks. Those that describe a step are divided by the schedule's shape at that step, so they
describe the level, which is what the controller sets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.controls import ROLES

LOSS_FEATURES = (
    "loss_over_first",
    "loss_change",
    "loss_over_best",
    "loss_trend",
    "loss_noise",
    "loss_peak",
)
MOTION_FEATURES = (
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
)
NETWORK_FEATURES = ("kernel_share", "log_matrices")
ROLE_FEATURES = tuple(f"{role}_{name}" for role in ROLES for name in ("step", "slope"))
_TINY = 1e-30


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
        return 1.0 if self.first is None else abs(self.mean) + 1e-3 * abs(self.first) + _TINY

    def _log(self, loss: float) -> float:
        """The log of a loss over the first one, carried smoothly through zero and below."""
        assert self.first is not None
        unit = 1e-4 * abs(self.first) + _TINY
        return math.asinh(loss / unit) - math.asinh(self.first / unit)

    def update(self, window: Sequence[float]) -> list[float]:
        losses = [loss for loss in window if math.isfinite(loss)]
        if not losses:
            return [self.log_mean] + [0.0] * (len(LOSS_FEATURES) - 1)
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
        return [
            math.asinh(log_mean / 0.3),
            math.asinh(change / 0.03),
            math.asinh(above_best / 0.03),
            math.asinh(trend / 0.03),
            math.log(noise + 3e-3),
            math.asinh((self._log(max(losses)) - log_mean) / 0.1),
        ]


@dataclass
class MotionFeatures:
    """Arrays are [layers, coordinates]. Only coordinates that have had a gradient count."""

    start: np.ndarray | None = None
    previous: np.ndarray | None = None
    previous_move: np.ndarray | None = None
    seen: np.ndarray | None = None
    log_first_gradient: float | None = None
    log_gradient: float | None = None

    def update(
        self,
        sample: np.ndarray,
        weights_per_sample: np.ndarray,
        *,
        steps: int,
        shape: float,
        rate: float,
        loss_scale: float,
        adaptive: bool,
        boosts: np.ndarray | None = None,
    ) -> list[float]:
        """`sample` holds the weights before and after the window's last step, and its gradient.

        `boosts` says by how much controls other than the level lengthened each layer's step.
        """
        if not np.isfinite(sample).all():
            sample = np.nan_to_num(sample, nan=0.0, posinf=0.0, neginf=0.0)
        weight, after, gradient = sample.astype(np.float64)
        if self.start is None or self.start.shape != weight.shape:
            self.start = self.previous = weight
            self.previous_move, self.seen = np.zeros_like(weight), np.zeros(weight.shape, bool)
        assert self.previous is not None
        assert self.seen is not None
        live = gradient != 0
        self.seen = self.seen | live
        # The gradient comes from a batch that had no part in `move`, so their product is an
        # unbiased slope of the loss along the path: negative while longer steps would pay.
        move, step = weight - self.previous, after - weight
        if boosts is not None:
            move, step = move / boosts[:, None], step / boosts[:, None]
        vectors = [
            weight,
            step,
            gradient,
            move,
            self.previous_move,
            weight - self.start,
            self.start,
        ]
        self.previous, self.previous_move = weight, move
        active = self.seen.any(axis=1)
        if not active.any():
            return [0.0] * len(MOTION_FEATURES)

        stacked = (np.stack(vectors, axis=1) * self.seen[:, None])[active]  # type: ignore[arg-type]
        dot = stacked @ stacked.transpose(0, 2, 1)  # [layers, vector, vector]
        norm = np.sqrt(dot.diagonal(axis1=1, axis2=2))
        cosine = dot / (norm[:, :, None] * norm[:, None, :] + _TINY)
        mean_cosine, weights_per_sample = cosine.mean(axis=0), weights_per_sample[active]
        w, u, g, m, earlier, total, start = range(len(vectors))

        def log_ratio(top: np.ndarray, bottom: np.ndarray, limit: float = 16.0) -> np.ndarray:
            return np.log((top + _TINY) / (bottom + _TINY)).clip(-limit, limit)

        # A layer that starts at zero is measured against the others.
        size = norm[:, w] + 0.03 * norm[:, w].mean()
        relative_step = log_ratio(norm[:, u] / shape, size)
        effect = weights_per_sample @ np.abs(stacked[:, g] * stacked[:, u]).sum(axis=1) / loss_scale
        slope = weights_per_sample @ dot[:, g, m] / loss_scale
        step_rms = math.sqrt(dot[:, u, u].sum() / self.seen.sum())
        log_gradient = 0.5 * math.log(weights_per_sample @ dot[:, g, g] + _TINY)
        if self.log_first_gradient is None or self.log_gradient is None:
            self.log_first_gradient = self.log_gradient = log_gradient
        gradient_change, self.log_gradient = log_gradient - self.log_gradient, log_gradient
        features = [
            relative_step.mean(),
            log_ratio(norm[:, u].sum() / shape, size.sum()),
            relative_step[-1],
            math.log(effect / shape + 1e-7),
            math.log(step_rms / rate + 1e-2) if adaptive else 0.0,
            -mean_cosine[g, u],
            math.asinh(mean_cosine[g, m] / 0.05),
            math.asinh(cosine[-1, g, m] / 0.05),
            math.asinh(slope / 0.01),
            mean_cosine[m, earlier],
            mean_cosine[m, total],
            log_ratio(norm[:, m], norm[:, u] * math.sqrt(steps), 3.0).mean(),
            np.log(norm[:, total] / (size + _TINY) + 1e-4).mean(),
            math.asinh(log_ratio(norm[:, w].sum(), norm[:, start].sum()) / 0.1),
            math.asinh(log_gradient - self.log_first_gradient),
            math.asinh(gradient_change / 0.3),
            live.sum() / self.seen.sum(),
        ]
        return [float(value) for value in features]


@dataclass
class RoleFeatures:
    """For each role, its step beside the others', and the loss's slope along its move.

    Both are of order 1, and 0 for a role that the model lacks.
    """

    previous: np.ndarray | None = None

    def update(
        self, sample: np.ndarray, roles: Sequence[str | None], boosts: np.ndarray
    ) -> list[float]:
        weight, after, gradient = np.nan_to_num(sample, posinf=0.0, neginf=0.0).astype(np.float64)
        fits = self.previous is not None and self.previous.shape == weight.shape
        move, self.previous = weight - (self.previous if fits else weight), weight
        size, step, length, pull = np.linalg.norm([weight, after - weight, move, gradient], axis=2)
        moving = (step > 0) & np.array([role is not None for role in roles])
        if not moving.any():
            return [0.0] * len(ROLE_FEATURES)
        relative = np.log((step / boosts + _TINY) / (size + 0.03 * size.mean() + _TINY))
        relative = (relative - relative[moving].mean()) / 2
        slope = np.arcsinh((move * gradient).sum(axis=1) / (length * pull + _TINY) / 0.1)
        members = np.array([[own == role for own in roles] for role in ROLES]) & moving
        shares = members / members.sum(axis=1, keepdims=True).clip(min=1)
        return (shares @ np.stack([relative, slope], axis=1)).ravel().tolist()
