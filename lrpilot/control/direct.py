"""The rule of the two `AdaptiveLearningRate` environments."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpilot.control.features import Features
from lrpilot.control.rules import Reading, Rule, scalar

DIRECT_BOUNDS = (1e-6, 0.1)
DIRECT_FEATURES = (
    "train_loss",
    "val_loss",
    "prediction_variance",
    "prediction_change_variance",
    "output_weight_mean",
    "output_weight_variance",
    "rate",
)


@dataclass
class DirectRule(Rule):
    """Xu et al. 2019 (arXiv 1909.09712): the action scales the rate itself."""

    feature_names = DIRECT_FEATURES
    observes_validation = True
    usual_bounds = DIRECT_BOUNDS
    window_power = 1

    discrete: bool = True
    predictions: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.timetable.flat = True
        self._set(self.level)

    def act(self, action: Any, noise: float = 0.0) -> None:
        self._open_window()
        up, down = self.action_range, 1 / self.action_range
        value = scalar(action)
        if self.discrete and value not in (0, 1, 2):
            raise ValueError(f"the action must be 0, 1 or 2, not {action!r}")
        factor = (up, down, 1.0)[int(value)] if self.discrete else min(up, max(down, value))
        self._set(self.level * factor + noise)

    def without_climb(self, action: Any) -> Any:
        value = scalar(action)
        return (value or 2) if self.discrete else min(value, 1.0)

    def _set(self, rate: float) -> None:
        self.level = min(max(rate, DIRECT_BOUNDS[0]), DIRECT_BOUNDS[1], self.max_lr)

    def rate(self, step: int) -> float:
        return self.level * self.shape(step)

    def back_off(self, factor: float) -> None:
        self._set(self.level / factor)

    def _features(self, reading: Reading) -> Features:
        now, weight, val_loss = reading.predictions, reading.output_weight, reading.val_loss
        assert now is not None
        assert weight is not None
        assert val_loss is not None
        before, self.predictions = self.predictions, now
        losses = [loss for loss in reading.losses if math.isfinite(loss)]
        with np.errstate(all="ignore"):  # a diverged trainee's weights overflow
            return {
                "train_loss": float(np.mean(losses)) if losses else val_loss,
                "val_loss": val_loss,
                "prediction_variance": now.var(),
                "prediction_change_variance": 0.0 if before is None else (now - before).var(),
                "output_weight_mean": weight.mean(),
                "output_weight_variance": weight.var(),
                "rate": self.level,
            }
