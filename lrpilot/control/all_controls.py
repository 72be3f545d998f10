"""The rule of `controls="all"`: a level, and bounded offsets about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lrpilot.control.controls import ACTIONS, CONTROLS, EVEN, ROLES, Controls
from lrpilot.control.features import ALL_FEATURES, SHAPES, Features, ValidationFeatures
from lrpilot.control.level import LevelRule
from lrpilot.control.rules import Reading
from lrpilot.control.weight_features import KindFeatures, RoleFeatures

REACH, SHAPE_FEATURES = CONTROLS["level_offset"].span, SHAPES
# Weight decay times a typical weight's size. The best falls as one over the steps in a pass (Wang
# and Aitchison, arXiv 2405.13698). The first pass repeats nothing, so it does not count.
_DECAY, _SHORTEST_PASS, _MOST_PASSES = 1.2, 10, 200


def _whole(action: Any) -> np.ndarray:
    """The controls after the momentum may be left out, and are then neutral."""
    values = np.asarray(action, dtype=np.float64).ravel()
    if not ACTIONS.index("momentum") < len(values) <= len(ACTIONS) or np.isnan(values).any():
        raise ValueError(f"the action must be {len(ACTIONS)} numbers, not {action!r}")
    return np.pad(values, (0, len(ACTIONS) - len(values)))


@dataclass
class AllControlsRule(LevelRule):
    """Features of a step are divided by the offsets, so that the level does not undo them."""

    feature_names = ALL_FEATURES

    own_momentum: float | None = None  # None leaves the momentum alone
    first_momentum: float = 0.0  # the optimizer's own, whether or not it is steered
    has_roles: bool = True
    decay_unit: float | None = None  # one over a typical weight; None leaves the decay alone
    plain_decay: bool = False
    gain_boost: float = 1.0  # on that role's rate, under an adaptive optimizer
    steps_per_epoch: float | None = None
    overfitting: float = 1.0  # from 0 to 1: the share of its decay that the run has asked for
    probes: int = 0  # steps at the start whose length is in the loss's unit: see `PROBE`
    # Logs of each control over its neutral value. One that is missing is neutral.
    offsets: dict[str, float] = field(default_factory=dict)
    previous_offsets: dict[str, float] = field(default_factory=dict)
    by_role: RoleFeatures = field(default_factory=RoleFeatures)
    weights: KindFeatures = field(default_factory=KindFeatures)
    validation: ValidationFeatures = field(default_factory=ValidationFeatures)

    def act(self, action: Any) -> None:
        values = _whole(action)
        named = dict(zip(ACTIONS, values.clip(-1, 1).tolist(), strict=True))
        offsets = {name: control.span * named[name] for name, control in CONTROLS.items()}
        self.previous_offsets, self.offsets = self.offsets if self.decision else offsets, offsets
        super().act(values[0])
        if self.probes and self.decision == 1:
            self.end = max(1, min(self.probes, self.total_steps // 2))

    def level_after(self, action: Any) -> tuple[float, float]:
        """The level that an action leads to, and its offset as a factor."""
        step, offset = _whole(action)[:2].clip(-1, 1).tolist()
        return self.level * self.action_range**step, math.exp(REACH * offset)

    def moved(self, action: Any, factor: float) -> tuple[list[float], float]:
        """The action whose level is that many times this one's, and what it leaves to `rescale`."""
        step, *rest = _whole(action).tolist()
        wanted = min(1.0, max(-1.0, step)) + math.log(factor, self.action_range)
        step = min(1.0, max(-1.0, wanted))
        return [step, *rest], self.action_range ** (wanted - step)

    def without_climb(self, action: Any) -> Any:
        named = dict(zip(ACTIONS, np.ravel(action).tolist(), strict=True))
        held = self.offsets.get("level_offset", 0.0) / CONTROLS["level_offset"].span
        most = {"level_step": 0.0, "level_offset": held}
        return [min(value, most.get(name, value)) for name, value in named.items()]

    def _settle(self) -> None:
        super()._settle()
        self.previous_offsets = self.offsets

    def value(self, name: str, step: int) -> float:
        """Of a control at a step of the current window."""
        old, new = self.previous_offsets.get(name, 0.0), self.offsets.get(name, 0.0)
        return CONTROLS[name].neutral * math.exp(old + self._share(step) * (new - old))

    def controls(self, step: int) -> Controls:
        level, memory = self.value("level_offset", step), self.value("momentum", step)
        boosts = {"gain": self.gain_boost} if self.adaptive else {}
        factors = tuple(self.value(role, step) * boosts.get(role, 1) for role in ROLES)
        factors = factors if self.has_roles else EVEN
        momentum = None if self.own_momentum is None else self.own_momentum ** (1 / memory)
        if momentum is not None and self.own_momentum is not None and not self.adaptive:
            level *= (1 - momentum) / (1 - self.own_momentum)  # SGD sums what Adam averages
        rate = min(super().rate(step) * level, self.bounds[1], self.max_lr)
        return Controls(rate, factors, momentum, self._weight_decay(step))

    @property
    def passes(self) -> float:
        """Over the data, in the whole run. Data of an unknown size counts as not repeated."""
        return min(self.planned_steps / (self.steps_per_epoch or math.inf), _MOST_PASSES)

    def full_decay(self) -> float:
        return _DECAY / max(self.steps_per_epoch or self.planned_steps / 20, _SHORTEST_PASS) * self.decay_unit

    def _weight_decay(self, step: int) -> float | None:
        if self.decay_unit is None:
            return None
        return self.overfitting * self.value("decay", step) * self.full_decay()

    def momentum(self, step: int) -> float:
        memory = self.value("momentum", step)
        return self.own_momentum ** (1 / memory) if self.own_momentum else self.first_momentum

    def rate(self, step: int) -> float:
        return self.controls(step).rate

    def _boosts(self, roles: Sequence[str | None]) -> np.ndarray:
        controls, own = self.controls(self.end - 1), self.own_momentum
        boost = math.exp(self.offsets["level_offset"])
        if own is not None and (now := controls.momentum) is not None:
            boost *= math.sqrt((1 - now) / (1 + now) * (1 + own) / (1 - own))  # of a noisy step
        return np.array([controls._replace(rate=boost).rate_of(role) for role in roles])

    def _features(self, reading: Reading) -> Features:
        tilt, own = 2 * self.progress - 1, self.own_momentum
        features = super()._features(reading) | {
            "constant": 1.0,
            "tilt": tilt,
            "bow": 1.5 * tilt**2 - 0.5,
            "own_momentum": 0.0 if own is None else -math.log10(1 - own),
            "has_roles": self.has_roles,
            "steers_decay": self.decay_unit is not None,
            "log_passes": math.log(max(1.0, self.passes)) / 2,
            "log_passes_done": math.log(max(1.0, self.passes * self.progress)) / 2,
            "length": math.log(self.planned_steps / 300) / 3,
            "window": math.log((self.end - self.begin + 1) / 10) / 4,
        }
        features |= self.validation.update(reading.validations, self.loss.log_mean)
        if reading.sample is None or reading.weights_per_sample is None:
            return features
        boosts, start, seen = self._boosts(reading.roles), self.motion.start, self.motion.seen
        assert start is not None
        assert seen is not None
        if self.has_roles:
            features |= self.by_role.update(reading.sample, reading.roles, boosts)
        return features | self.weights.update(
            reading.sample[:, : len(start)],
            reading.weights_per_sample,
            start=start,
            seen=seen,
            rates=LevelRule.rate(self, self.end - 1) * boosts[: len(start)],
            level=self.level,
            adaptive=self.adaptive,
        )
