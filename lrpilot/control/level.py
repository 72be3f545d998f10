"""The rule of `controls="level"`, which the rule of all controls extends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lrpilot.control.features import NETWORK_FEATURES, Features, LossFeatures
from lrpilot.control.rules import Reading, Rule, scalar
from lrpilot.control.weight_features import MotionFeatures

START_LEVEL = 1e-5
LEVEL_BOUNDS = (1e-9, 30.0)


@dataclass
class LevelRule(Rule):
    """`LRPilot-v0`: the action scales the level of the base schedule."""

    usual_bounds = LEVEL_BOUNDS
    window_power = 2  # the level must be found early, and then matters less

    adaptive: bool = True
    previous_level: float = 0.0
    last_action: float = 0.0
    loss: LossFeatures = field(default_factory=LossFeatures)
    motion: MotionFeatures = field(default_factory=MotionFeatures)

    def act(self, action: Any) -> None:
        self._open_window()
        self.previous_level = self.level = min(self.level, self.max_lr)
        wanted = self.level * self.action_range ** min(1.0, max(-1.0, scalar(action)))
        self.level = min(max(wanted, self.bounds[0]), self.bounds[1], self.max_lr)
        self.last_action = math.log(self.level / self.previous_level, self.action_range)

    def without_climb(self, action: Any) -> Any:
        return min(scalar(action), 0.0)

    def rescale(self, factor: float) -> None:
        super().rescale(factor)
        self.previous_level *= factor

    def limit(self, level: float) -> None:
        """From now on, and for the rest of the window."""
        self.level, self.previous_level = min(self.level, level), min(self.previous_level, level)

    def _settle(self) -> None:
        self.previous_level = self.level

    def _share(self, step: int) -> float:
        """A decision takes effect bit by bit, over its window."""
        return min(1.0, (step + 1 - self.begin) / max(1, self.end - self.begin))

    def level_at(self, step: int) -> float:
        return self.previous_level * (self.level / self.previous_level) ** self._share(step)

    def rate(self, step: int) -> float:
        return min(self.level_at(step) * self.shape(step), self.max_lr)

    def _boosts(self, roles: Sequence[str | None]) -> np.ndarray | None:
        """See `MotionFeatures.update`."""
        return None

    def back_off(self, factor: float) -> None:
        lowest = min(self.level, self.previous_level) / factor
        self.level = self.previous_level = max(lowest, self.bounds[0])

    def _features(self, reading: Reading) -> Features:
        steps, (progress, decision_share) = self.end - self.begin, self._stage()
        features = self.loss.update(reading.losses) | {
            "progress": progress,
            "decision_share": decision_share,
            # Capped a little beyond the longest training task: further out, it would be a guess.
            "log_run_length": math.log(min(self.planned_steps, 3000)),
            "log_window": math.log(min(steps, 200) + 1),
            "last_action": self.last_action,
            "adaptive_optimizer": self.adaptive,
        }
        if reading.sample is None or reading.weights_per_sample is None:
            return features
        matrices = len(reading.weights_per_sample)
        motion = self.motion.update(
            reading.sample[:, :matrices],
            reading.weights_per_sample,
            steps=steps,
            shape=self.shape(self.end - 1),
            rate=LevelRule.rate(self, self.end - 1),
            loss_scale=self.loss.scale,
            adaptive=self.adaptive,
            boosts=self._boosts(reading.roles[:matrices]),
        )
        return features | motion | dict(zip(NETWORK_FEATURES, reading.network, strict=True))
