"""The rule of `controls="all"`: a level, and bounded offsets about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lrpilot.control.circumstances import (
    VALIDATION_FEATURES,
    WEIGHT_FEATURES,
    ValidationFeatures,
    WeightFeatures,
)
from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.control.features import ROLE_FEATURES, RoleFeatures
from lrpilot.control.rules import LEVEL_BOUNDS, LEVEL_FEATURES, LevelRule, Reading

# Only the first action compounds. Each of the others sets its control afresh, within e^REACH.
ACTIONS = ("level_step", "level_offset", *ROLES, "momentum")
REACH = 3.5
SHAPE_FEATURES = ("constant", "tilt", "bow")
ALL_FEATURES = (
    *LEVEL_FEATURES,
    *SHAPE_FEATURES,
    "own_momentum",
    "has_roles",
    *ROLE_FEATURES,
    *WEIGHT_FEATURES,
    *VALIDATION_FEATURES,
)
MOST_REACH = 0.5  # see `WeightFeatures.reach`; the level climbs no further
# Of the first loss. SGD's steps then fade with the gradient, and hide a rate that is unstable.
_SOLVED = 0.01
_NO_OFFSETS = (0.0,) * (len(ACTIONS) - 1)


@dataclass
class AllControlsRule(LevelRule):
    """Features of a step are divided by the offsets, so that the level does not undo them."""

    feature_names = ALL_FEATURES
    patient = brakes = True

    own_momentum: float | None = None  # None leaves the momentum alone
    has_roles: bool = True
    offsets: Sequence[float] = _NO_OFFSETS  # natural logs
    previous_offsets: Sequence[float] = _NO_OFFSETS
    by_role: RoleFeatures = field(default_factory=RoleFeatures)
    weights: WeightFeatures = field(default_factory=WeightFeatures)
    validation: ValidationFeatures = field(default_factory=ValidationFeatures)

    def act(self, action: Any) -> None:
        values = np.asarray(action, dtype=np.float64).ravel()
        if len(values) != len(ACTIONS) or np.isnan(values).any():
            raise ValueError(f"the action must be {len(ACTIONS)} numbers, not {action!r}")
        offsets = (REACH * values[1:].clip(-1, 1)).tolist()
        self.previous_offsets, self.offsets = self.offsets if self.decision else offsets, offsets
        super().act(values[0])

    def within_reach(self, action: Any, ceiling: float = math.inf) -> Any:
        step, *rest = np.asarray(action, dtype=np.float64).ravel().tolist()
        step = min(step, max(-1.0, math.log(ceiling / self.level, self.action_range)))
        if not self.adaptive and 0 <= self.loss.mean < _SOLVED * (self.loss.first or 0):
            return [min(step, 0.0), *rest]
        if not (reach := self.weights.reach(self.level)):
            return [step, *rest]
        return [min(step, max(0.0, math.log(MOST_REACH / reach, self.action_range))), *rest]

    def without_climb(self, action: Any) -> Any:
        step, offset, *rest = np.asarray(action, dtype=np.float64).ravel().tolist()
        return [min(step, 0.0), min(offset, self.offsets[0] / REACH), *rest]

    def _settle(self) -> None:
        super()._settle()
        self.previous_offsets = self.offsets

    def controls(self, step: int) -> Controls:
        share, pairs = self._share(step), zip(self.previous_offsets, self.offsets, strict=True)
        level, *factors, memory = (math.exp(old + share * (new - old)) for old, new in pairs)
        momentum = None if self.own_momentum is None else self.own_momentum ** (1 / memory)
        if momentum is not None and self.own_momentum is not None and not self.adaptive:
            level *= (1 - momentum) / (1 - self.own_momentum)  # SGD sums what Adam averages
        rate = min(super().rate(step) * level, LEVEL_BOUNDS[1], self.max_lr)
        return Controls(rate, tuple(factors) if self.has_roles else EVEN, momentum)

    def rate(self, step: int) -> float:
        return self.controls(step).rate

    def _boosts(self, roles: Sequence[str | None]) -> np.ndarray:
        controls, own = self.controls(self.end - 1), self.own_momentum
        boost = math.exp(self.offsets[0])
        if own is not None and (now := controls.momentum) is not None:
            boost *= math.sqrt((1 - now) / (1 + now) * (1 + own) / (1 - own))  # of a noisy step
        return np.array([controls._replace(rate=boost).rate_of(role) for role in roles])

    def _features(self, reading: Reading) -> list[float]:
        tilt = 2 * self.progress - 1
        memory = 0.0 if self.own_momentum is None else -math.log10(1 - self.own_momentum)
        by_role = [0.0] * len(ROLE_FEATURES)
        if reading.sample is not None and self.has_roles:
            boosts = self._boosts(reading.roles)
            by_role = self.by_role.update(reading.sample, reading.roles, boosts)
        run = [1.0, tilt, 1.5 * tilt**2 - 0.5, memory, float(self.has_roles)]
        features = [*super()._features(reading), *run, *by_role, *self._weight_features(reading)]
        return features + self.validation.update(reading.validations, self.loss.log_mean)

    def _weight_features(self, reading: Reading) -> list[float]:
        start, seen = self.motion.start, self.motion.seen
        if (
            reading.sample is None
            or reading.weights_per_sample is None
            or start is None
            or seen is None
        ):
            return [0.0] * len(WEIGHT_FEATURES)
        return self.weights.update(
            reading.sample[:, : len(start)],
            reading.weights_per_sample,
            start=start,
            seen=seen,
            rates=LevelRule.rate(self, self.end - 1) * self._boosts(reading.roles[: len(start)]),
            level=self.level,
            adaptive=self.adaptive,
        )
