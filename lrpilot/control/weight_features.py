"""Features from a sample of the weights: how they move, and what kind of run this is.

Those that describe a step are divided by the schedule's shape at that step, so they describe the
level, which is what the controller sets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.controls import ROLES
from lrpilot.control.features import TINY, Features


def _rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=axis))


@dataclass
class MotionFeatures:
    """Arrays are [layers, coordinates]. Only coordinates that have had a gradient count."""

    start: np.ndarray | None = None
    previous: np.ndarray | None = None
    previous_move: np.ndarray | None = None
    seen: np.ndarray | None = None
    log_first_gradient: float | None = None
    log_gradient: float | None = None

    def begin(self, weight: np.ndarray) -> None:
        self.start = self.previous = weight
        self.previous_move, self.seen = np.zeros_like(weight), np.zeros(weight.shape, bool)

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
    ) -> Features:
        """`sample` holds the weights before and after the window's last step, and its gradient.

        `boosts` says by how much controls other than the level lengthened each layer's step.
        """
        if not np.isfinite(sample).all():
            sample = np.nan_to_num(sample, nan=0.0, posinf=0.0, neginf=0.0)
        weight, after, gradient = sample.astype(np.float64)
        if self.start is None or self.start.shape != weight.shape:
            self.begin(weight)
        assert self.start is not None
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
            return {}

        stacked = (np.stack(vectors, axis=1) * self.seen[:, None])[active]  # type: ignore[arg-type]
        dot = stacked @ stacked.transpose(0, 2, 1)  # [layers, vector, vector]
        norm = np.sqrt(dot.diagonal(axis1=1, axis2=2))
        cosine = dot / (norm[:, :, None] * norm[:, None, :] + TINY)
        mean_cosine, weights_per_sample = cosine.mean(axis=0), weights_per_sample[active]
        w, u, g, m, earlier, total, start = range(len(vectors))

        def log_ratio(top: np.ndarray, bottom: np.ndarray, limit: float = 16.0) -> np.ndarray:
            return np.log((top + TINY) / (bottom + TINY)).clip(-limit, limit)

        # A layer that starts at zero is measured against the others.
        size = norm[:, w] + 0.03 * norm[:, w].mean()
        relative_step = log_ratio(norm[:, u] / shape, size)
        effect = weights_per_sample @ np.abs(stacked[:, g] * stacked[:, u]).sum(axis=1) / loss_scale
        slope = weights_per_sample @ dot[:, g, m] / loss_scale
        step_rms = math.sqrt(dot[:, u, u].sum() / self.seen.sum())
        log_gradient = 0.5 * math.log(weights_per_sample @ dot[:, g, g] + TINY)
        if self.log_first_gradient is None or self.log_gradient is None:
            self.log_first_gradient = self.log_gradient = log_gradient
        gradient_change, self.log_gradient = log_gradient - self.log_gradient, log_gradient
        return {
            "step_over_weight": relative_step.mean(),
            "step_over_weight_pooled": log_ratio(norm[:, u].sum() / shape, size.sum()),
            "step_over_weight_output": relative_step[-1],
            "step_effect_on_loss": math.log(effect / shape + 1e-7),
            "step_over_rate": math.log(step_rms / rate + 1e-2) if adaptive else 0.0,
            "step_along_gradient": -mean_cosine[g, u],
            "slope_cosine": math.asinh(mean_cosine[g, m] / 0.05),
            "slope_cosine_output": math.asinh(cosine[-1, g, m] / 0.05),
            "slope_over_loss": math.asinh(slope / 0.01),
            "turn_cosine": mean_cosine[m, earlier],
            "outward_cosine": mean_cosine[m, total],
            "straightness": log_ratio(norm[:, m], norm[:, u] * math.sqrt(steps), 3.0).mean(),
            "distance_from_start": np.log(norm[:, total] / (size + TINY) + 1e-4).mean(),
            "weight_growth": math.asinh(log_ratio(norm[:, w].sum(), norm[:, start].sum()) / 0.1),
            "gradient_over_first": math.asinh(log_gradient - self.log_first_gradient),
            "gradient_change": math.asinh(gradient_change / 0.3),
            "live_share": live.sum() / self.seen.sum(),
        }


@dataclass
class RoleFeatures:
    """For each role, its step beside the others', and the loss's slope along its move.

    Both are of order 1, and 0 for a role that the model lacks.
    """

    previous: np.ndarray | None = None

    def update(
        self, sample: np.ndarray, roles: Sequence[str | None], boosts: np.ndarray
    ) -> Features:
        weight, after, gradient = np.nan_to_num(sample, posinf=0.0, neginf=0.0).astype(np.float64)
        fits = self.previous is not None and self.previous.shape == weight.shape
        move, self.previous = weight - (self.previous if fits else weight), weight
        size, step, length, pull = np.linalg.norm([weight, after - weight, move, gradient], axis=2)
        moving = (step > 0) & np.array([role is not None for role in roles])
        if not moving.any():
            return {}
        relative = np.log((step / boosts + TINY) / (size + 0.03 * size.mean() + TINY))
        relative = (relative - relative[moving].mean()) / 2
        slope = np.arcsinh((move * gradient).sum(axis=1) / (length * pull + TINY) / 0.1)
        members = np.array([[own == role for own in roles] for role in ROLES]) & moving
        shares = members / members.sum(axis=1, keepdims=True).clip(min=1)
        means = zip(ROLES, shares @ np.stack([relative, slope], axis=1), strict=True)
        return {
            f"{r}_{name}": row[i] for r, row in means for i, name in enumerate(("step", "slope"))
        }


@dataclass
class KindFeatures:
    """Pretrained or fresh, noisy or exact, dense or sparse. Arrays are [layers, coordinates]."""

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
    ) -> Features:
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
        agreement = ((gradient * earlier).mean(axis=1) / (lengths + TINY)).mean()
        pull = float(_rms(gradient[live])) if live.any() and not adaptive else 0.0
        return {
            "weight_tails": 2 * min(tails, 1.0),
            "zero_start_share": 2 * float((sizes == 0).mean()),
            # Capped near the largest networks that a controller has been fitted to.
            "log_matrix_size": math.log(min(np.median(weights_per_sample), 3000) / 10) / 2,
            "size": math.log(weights_per_sample.sum() / 100) / 4,
            "touched_share": 2 * (float(seen.mean()) - 1),
            "lasting_share": 2 * (float((weight != start)[seen].mean()) - 1 if seen.any() else -1),
            "gradient_agreement": math.asinh(agreement / 0.2),
            "step_over_gradient": min(max(math.log((self.step_per_rate or pull) / pull), -4), 4) / 2
            if pull
            else 0.0,
            "reach": math.log(min(self.reach(level), 10.0) / 0.01 + 0.01) / 2,
        }
