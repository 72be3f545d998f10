"""Works out a controller's features from a window's losses and from a sample of the weights.

Those that describe a step are divided by the schedule's shape and offsets at that step, so they
describe the level, which is what the controller sets. docs/environments.md says what each means.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lrpilot.control.controls import ROLES
from lrpilot.control.overfitting import Validation
from lrpilot.control.rules import FEATURES, NETWORK_FEATURES, OBSERVATION_BOUND
from lrpilot.control.schedule import QUICK_PROGRESS, QUICK_STEPS, Schedule

Features = dict[str, float]
TINY = 1e-30
USUAL_DROP = 0.3  # at which the feature "drop" is 0
_MOST_PASSES = 200


@dataclass
class Reading:
    """What a decision is shown besides the losses, on the host."""

    sample: Any = None  # [3, rows, coordinates]: the weights before and after, and the gradient
    weights_per_sample: Any = None  # for each matrix's row; a row of gains and of biases follows
    network: Sequence[float] = (0.0,) * len(NETWORK_FEATURES)
    roles: Sequence[str | None] = ()  # of the sample's rows
    has_gradient: bool = True  # whether any weight of any rank had one, sampled or not
    clipping: float = 1.0  # the loss's own gradient over the sample's
    least_loss_scale: float = 0.0  # where the loss's own size says nothing: see `Band.loss_scale`
    of_steps: Features = field(default_factory=dict)  # see `step_features`
    distances: Any = None  # of whole matrices: see `distances_from_start`
    # For a direct controller:
    val_loss: Any = None
    predictions: Any = None  # [examples, classes]
    output_weight: Any = None

    @property
    def matrices(self) -> np.ndarray:
        """The sample without its rows of gains and biases."""
        return self.sample[:, : len(self.weights_per_sample)].astype(np.float64)

    @property
    def finite_matrices(self) -> np.ndarray:
        return np.nan_to_num(self.matrices, posinf=0.0, neginf=0.0)

    def whole(self, values: np.ndarray) -> float:
        """From [matrices, coordinates] of the sample, an estimate of the sum over all weights."""
        return float(self.weights_per_sample @ values.sum(axis=1))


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


def _rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=axis))


def _floored(sizes: np.ndarray) -> np.ndarray:
    """A layer that starts at zero is measured against the others."""
    return sizes + 0.03 * sizes.mean()


@dataclass
class MotionFeatures:
    """Arrays are [layers, coordinates]. Only coordinates that have had a gradient count."""

    start: Any = None
    previous: Any = None
    previous_move: Any = None
    seen: Any = None  # which coordinates have had a gradient
    log_first_gradient: float | None = None
    log_gradient: float | None = None

    def begin(self, weight: np.ndarray) -> None:
        self.start = self.previous = weight
        self.previous_move, self.seen = np.zeros_like(weight), np.zeros(weight.shape, bool)

    def update(
        self, reading: Reading, schedule: Schedule, loss_scale: float, boosts: np.ndarray
    ) -> Features:
        """`boosts` says by how much controls other than the level lengthened each layer's step."""
        weight, after, gradient = reading.finite_matrices
        steps, adaptive = schedule.end - schedule.begin, schedule.traits.adaptive
        shape, rate = schedule.shape(schedule.end - 1), schedule.base_rate(schedule.end - 1)
        if self.start is None or self.start.shape != weight.shape:
            self.begin(weight)
        live = gradient != 0
        self.seen = self.seen | live
        # The gradient comes from a batch that had no part in `move`, so their product is an
        # unbiased slope of the loss along the path: negative while longer steps would pay.
        move, step = (weight - self.previous) / boosts[:, None], (after - weight) / boosts[:, None]
        travel = weight - self.start
        vectors = [weight, step, gradient, move, self.previous_move, travel, self.start]
        self.previous, self.previous_move = weight, move
        active = self.seen.any(axis=1)
        if not active.any():
            return {}

        stacked = (np.stack(vectors, axis=1) * self.seen[:, None])[active]
        dot = stacked @ stacked.transpose(0, 2, 1)  # [layers, vector, vector]
        norm = np.sqrt(dot.diagonal(axis1=1, axis2=2))
        cosine = dot / (norm[:, :, None] * norm[:, None, :] + TINY)
        mean_cosine, weights_per_sample = cosine.mean(axis=0), reading.weights_per_sample[active]
        w, u, g, m, earlier, total, start = range(len(vectors))

        def log_ratio(top: np.ndarray, bottom: np.ndarray, limit: float = 16.0) -> np.ndarray:
            return np.log((top + TINY) / (bottom + TINY)).clip(-limit, limit)

        size = _floored(norm[:, w])
        relative_step = log_ratio(norm[:, u] / shape, size)
        effect = weights_per_sample @ np.abs(stacked[:, g] * stacked[:, u]).sum(axis=1) / loss_scale
        slope = weights_per_sample @ dot[:, g, m] / loss_scale
        step_rms = math.sqrt(dot[:, u, u].sum() / self.seen.sum())
        log_gradient = 0.5 * math.log(weights_per_sample @ dot[:, g, g] + TINY)
        if self.log_first_gradient is None or self.log_gradient is None:
            self.log_first_gradient = self.log_gradient = log_gradient
        gradient_change, self.log_gradient = log_gradient - self.log_gradient, log_gradient
        moved, sizes = (norm[:, [total, w]] if reading.distances is None else reading.distances).T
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
            "distance_from_start": np.log(moved / (_floored(sizes) + TINY) + 1e-4).mean(),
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

    def update(self, reading: Reading, boosts: np.ndarray) -> Features:
        sample, roles = reading.sample, reading.roles
        weight, after, gradient = np.nan_to_num(sample, posinf=0.0, neginf=0.0).astype(np.float64)
        fits = self.previous is not None and self.previous.shape == weight.shape
        move, self.previous = weight - (self.previous if fits else weight), weight
        size, step, length, pull = np.linalg.norm([weight, after - weight, move, gradient], axis=2)
        moving = (step > 0) & np.array([role is not None for role in roles])
        if not moving.any():
            return {}
        relative = np.log((step / boosts + TINY) / (_floored(size) + TINY))
        relative = (relative - relative[moving].mean()) / 2
        slope = np.arcsinh((move * gradient).sum(axis=1) / (length * pull + TINY) / 0.1)
        members = np.array([[own == role for own in roles] for role in ROLES]) & moving
        shares = members / members.sum(axis=1, keepdims=True).clip(min=1)
        means = zip(ROLES, shares @ np.stack([relative, slope], axis=1), strict=True)
        return {
            f"{r}_{name}": row[i] for r, row in means for i, name in enumerate(("step", "slope"))
        }


@dataclass
class WeightFeatures:
    """Pretrained or fresh, noisy or exact, dense or sparse. Arrays are [layers, coordinates]."""

    gradient: np.ndarray | None = None  # at the last decision
    step_per_rate: float | None = None  # of the weights that last had a gradient
    size: float = 0.0  # of a typical weight; 0 if all began at 0, and so give no scale

    def update_ratio(self, level: float) -> float:
        """The share of their size by which one step at this level moves the weights that learn."""
        return level * (self.step_per_rate or 0.0) / self.size if self.size else 0.0

    def update(
        self, reading: Reading, schedule: Schedule, motion: MotionFeatures, rates: np.ndarray
    ) -> Features:
        """`rates` are those of the sampled step, by layer."""
        weight, after, gradient = reading.finite_matrices
        start, seen, weights_per_sample = motion.start, motion.seen, reading.weights_per_sample
        level, adaptive = schedule.level, schedule.traits.adaptive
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
            "reach": math.log(min(self.update_ratio(level), 10.0) / 0.01 + 0.01) / 2,
        }


@dataclass
class Observer:
    """Remembers what the features need of earlier windows."""

    loss: LossFeatures = field(default_factory=LossFeatures)
    motion: MotionFeatures = field(default_factory=MotionFeatures)
    by_role: RoleFeatures = field(default_factory=RoleFeatures)
    weights: WeightFeatures = field(default_factory=WeightFeatures)
    predictions: np.ndarray | None = None

    def observe(
        self, schedule: Schedule, losses: Sequence[float], reading: Reading, validation: Validation
    ) -> np.ndarray:
        if schedule.kind == "direct":
            found = self._of_predictions(losses, reading) | {"rate": schedule.level}
        else:
            found = _of_plan(schedule) | self.loss.update(losses)
            found |= validation.features(self.loss.log_mean) | reading.of_steps
            found |= {} if reading.sample is None else self._of_sample(schedule, reading)
        values = np.array([found.get(name, 0.0) for name in FEATURES[schedule.kind]], np.float64)
        return np.nan_to_num(values).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)

    def _of_sample(self, schedule: Schedule, reading: Reading) -> Features:
        last, traits = schedule.end - 1, schedule.traits
        controls, rate = schedule.controls(last), schedule.base_rate(last)
        boost = math.exp(schedule.offsets.get("level_offset", 0.0))
        if (own := traits.momentum) is not None and (now := controls.momentum) is not None:
            boost *= math.sqrt((1 - now) / (1 + now) * (1 + own) / (1 - own))  # of a noisy step
        boosts = np.array([controls._replace(rate=boost).rate_of(role) for role in reading.roles])
        of_matrices = boosts[: len(reading.weights_per_sample)]
        found = dict(zip(NETWORK_FEATURES, reading.network, strict=True))
        loss_scale = max(self.loss.scale, reading.least_loss_scale) / reading.clipping
        found |= self.motion.update(reading, schedule, loss_scale, of_matrices)
        if traits.has_roles:
            found |= self.by_role.update(reading, boosts)
        return found | self.weights.update(reading, schedule, self.motion, rate * of_matrices)

    def _of_predictions(self, window: Sequence[float], reading: Reading) -> Features:
        now, weight, val_loss = reading.predictions, reading.output_weight, reading.val_loss
        before, self.predictions = self.predictions, now
        losses = [loss for loss in window if math.isfinite(loss)]
        with np.errstate(all="ignore"):  # a diverged trainee's weights overflow
            return {
                "train_loss": float(np.mean(losses)) if losses else val_loss,
                "val_loss": val_loss,
                "prediction_variance": now.var(),
                "prediction_change_variance": 0.0 if before is None else (now - before).var(),
                "output_weight_mean": weight.mean(),
                "output_weight_variance": weight.var(),
            }


def step_features(measures: list[list[float]], level: float, loss_scale: float) -> Features:
    """A row for each step holds its drop at a rate of 1, its slope and its rate: see `Signals`."""
    drops, slopes, rates = np.array(measures).reshape(-1, 3).T
    if not (loss_scale and (drops * rates).any()):
        return {}
    taken = (drops * rates).mean()
    return {
        "drop": min(max(math.log(level * drops.mean() / loss_scale / USUAL_DROP), -12), 6) / 2,
        "drop_spread": math.log(drops.std() / drops.mean() + 0.1) + 1,
        "slope_direction": 2 * slopes.sum() / (np.abs(slopes).sum() + TINY),
        "slope_over_drop": math.asinh(slopes.mean() / taken / 0.01) / 2,
        "gradient_noise": math.log(slopes.std() / taken / 0.02 + 0.05),
    }


def _of_plan(schedule: Schedule) -> Features:
    traits, window, steps = schedule.traits, schedule.end - schedule.begin, schedule.planned_steps
    progress, decision_share = schedule.progress, schedule.decision / schedule.decisions
    tilt = 2 * progress - 1
    passes = min(steps / (schedule.steps_per_epoch or math.inf), _MOST_PASSES)
    if schedule.starts_quickly:  # a pair that a short run also meets
        progress = max(
            progress, min((schedule.end - schedule.waited) / QUICK_STEPS, QUICK_PROGRESS)
        )
        decision_share = math.sqrt(progress)
    return {
        "progress": progress,
        "decision_share": decision_share,
        # Capped a little beyond the longest training task: further out, it would be a guess.
        "log_run_length": math.log(min(steps, 3000)),
        "log_window": math.log(min(window, 200) + 1),
        "last_action": schedule.last_action,
        "adaptive_optimizer": traits.adaptive,
        "constant": 1.0,
        "tilt": tilt,
        "bow": 1.5 * tilt**2 - 0.5,
        "own_momentum": -math.log10(1 - (traits.momentum or 0.0)),
        "has_roles": traits.has_roles,
        "steers_decay": traits.decay_unit is not None,
        "log_passes": math.log(max(1.0, passes)) / 2,
        "log_passes_done": math.log(max(1.0, passes * schedule.progress)) / 2,
        "pretrained": traits.pretrained and schedule.decision > 0,  # weights may yet be loaded
        "whitened": traits.is_pilot,
        "length": math.log(steps / 300) / 3,
        "window": math.log((window + 1) / 10) / 4,
    }
