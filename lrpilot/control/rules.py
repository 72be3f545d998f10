"""How an action becomes controls, and how a stretch of training becomes an observation."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from lrpilot.control.controls import Controls
from lrpilot.control.features import (
    LOSS_FEATURES,
    MOTION_FEATURES,
    NETWORK_FEATURES,
    LossFeatures,
    MotionFeatures,
)
from lrpilot.renamed import formerly, moved_from

__getattr__ = moved_from(__name__)

WARMUP_SHARE = 0.1
START_LEVEL = 1e-5
LEVEL_BOUNDS = (1e-9, 30.0)
DIRECT_BOUNDS = (1e-6, 0.1)
OBSERVATION_BOUND = 1e6

LEVEL_FEATURES = (
    "progress",
    "decision_share",
    "log_run_length",
    "log_window",
    "last_action",
    "adaptive_optimizer",
    *LOSS_FEATURES,
    *MOTION_FEATURES,
    *NETWORK_FEATURES,  # new features go last: an older controller reads those that it knows
)
DIRECT_FEATURES = (
    "train_loss",
    "val_loss",
    "prediction_variance",
    "prediction_change_variance",
    "output_weight_mean",
    "output_weight_variance",
    "rate",
)


def warmup_and_decay(step: int, total_steps: int) -> float:
    """The base schedule: linear up to 1 over a tenth of the run, then linear towards 0."""
    warmup = max(1, round(WARMUP_SHARE * total_steps))
    return min((step + 1) / warmup, (total_steps - step) / (total_steps - warmup + 1))


@formerly(stands_for="weights_per_sample")
@dataclass
class Reading:
    """What one window of training left behind, on the host. A rule uses the parts that it needs."""

    losses: Sequence[float] = ()
    sample: np.ndarray | None = None  # [weights before, weights after, gradient] of the last step
    weights_per_sample: np.ndarray | None = None
    val_loss: float | None = None
    predictions: np.ndarray | None = None  # [examples, classes]
    output_weight: np.ndarray | None = None
    network: Sequence[float] = (0.0,) * len(NETWORK_FEATURES)
    roles: Sequence[str | None] = ()  # of the sample's rows


@dataclass
class Rule(ABC):
    feature_names: ClassVar[tuple[str, ...]]
    observes_validation: ClassVar[bool] = False  # if not, it observes a sample of the weights

    total_steps: int
    decisions: int
    action_range: float
    first_level: float
    level: float
    max_lr: float = math.inf
    decision: int = 0  # how many have been made
    begin: int = 0  # the current window is steps [begin, end)
    end: int = 0

    @property
    def finished(self) -> bool:
        """Whether the current window is the last."""
        return self.end >= self.total_steps

    def _open_window(self, power: int) -> None:
        self.decision += 1
        share = min(1.0, self.decision / self.decisions) ** power
        self.begin, self.end = self.end, max(self.end + 1, round(share * self.total_steps))

    def window_rates(self) -> list[float]:
        return [self.rate(step) for step in range(self.begin, self.end)]

    def controls(self, step: int) -> Controls:
        """Those of a step in the current window."""
        return Controls(self.rate(step))

    @abstractmethod
    def act(self, action: Any) -> None:
        """Take a decision and open its window."""

    @abstractmethod
    def rate(self, step: int) -> float:
        """The rate of a step in the current window."""

    @abstractmethod
    def back_off(self, factor: float) -> None:
        """Divide the rate at once, for the rest of the run."""

    @abstractmethod
    def _features(self, reading: Reading) -> list[float]: ...

    def observe(self, reading: Reading) -> np.ndarray:
        """The observation after the current window, or the first one if there has been none."""
        values = np.nan_to_num(np.array(self._features(reading), dtype=np.float64))
        return values.clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)

    def state_dict(self) -> dict[str, Any]:
        from lrpilot.control.stored import rule_state  # it knows every rule, and needs torch

        return rule_state(self)

    def restarted(self) -> "Rule":
        """The same rule before its first decision, to replay a run's actions on."""
        return dataclasses.replace(self, level=self.first_level, decision=0, begin=0, end=0)


@dataclass
class LevelRule(Rule):
    """`LRPilot-v0`: the action scales the level of the base schedule."""

    feature_names: ClassVar[tuple[str, ...]] = LEVEL_FEATURES

    adaptive: bool = True
    previous_level: float = 0.0
    last_action: float = 0.0
    loss: LossFeatures = field(default_factory=LossFeatures)
    motion: MotionFeatures = field(default_factory=MotionFeatures)

    def act(self, action: Any) -> None:
        # Windows grow with the square: the level must be found early, and then matters less.
        self._open_window(power=2)
        self.previous_level = self.level = min(self.level, self.max_lr)
        wanted = self.level * self.action_range ** min(1.0, max(-1.0, _scalar(action)))
        self.level = min(max(wanted, LEVEL_BOUNDS[0]), LEVEL_BOUNDS[1], self.max_lr)
        self.last_action = math.log(self.level / self.previous_level, self.action_range)

    def _share(self, step: int) -> float:
        """A decision takes effect bit by bit, over its window."""
        return (step + 1 - self.begin) / (self.end - self.begin)

    def rate(self, step: int) -> float:
        level = self.previous_level * (self.level / self.previous_level) ** self._share(step)
        return min(level * warmup_and_decay(step, self.total_steps), self.max_lr)

    def _boosts(self, roles: Sequence[str | None]) -> np.ndarray | None:
        """See `MotionFeatures.update`."""
        return None

    def back_off(self, factor: float) -> None:
        lowest = min(self.level, self.previous_level) / factor
        self.level = self.previous_level = max(lowest, LEVEL_BOUNDS[0])

    def _features(self, reading: Reading) -> list[float]:
        steps = self.end - self.begin
        features = [
            self.end / self.total_steps,
            self.decision / self.decisions,
            # Capped a little beyond the longest training task: further out, it would be a guess.
            math.log(min(self.total_steps, 3000)),
            math.log(min(steps, 200) + 1),
            self.last_action,
            float(self.adaptive),
            *self.loss.update(reading.losses),
        ]
        if reading.sample is None or reading.weights_per_sample is None:
            return features + [0.0] * (len(MOTION_FEATURES) + len(NETWORK_FEATURES))
        matrices = len(reading.weights_per_sample)
        motion = self.motion.update(
            reading.sample[:, :matrices],
            reading.weights_per_sample,
            steps=steps,
            shape=warmup_and_decay(self.end - 1, self.total_steps),
            rate=LevelRule.rate(self, self.end - 1),
            loss_scale=self.loss.scale,
            adaptive=self.adaptive,
            boosts=self._boosts(reading.roles[:matrices]),
        )
        return [*features, *motion, *reading.network]


@dataclass
class DirectRule(Rule):
    """Xu et al. 2019 (arXiv 1909.09712): the action scales the rate itself."""

    feature_names = DIRECT_FEATURES
    observes_validation = True

    discrete: bool = True
    predictions: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._set(self.level)

    def act(self, action: Any, noise: float = 0.0) -> None:
        self._open_window(power=1)
        up, down = self.action_range, 1 / self.action_range
        value = _scalar(action)
        if self.discrete and value not in (0, 1, 2):
            raise ValueError(f"the action must be 0, 1 or 2, not {action!r}")
        factor = (up, down, 1.0)[int(value)] if self.discrete else min(up, max(down, value))
        self._set(self.level * factor + noise)

    def _set(self, rate: float) -> None:
        self.level = min(max(rate, DIRECT_BOUNDS[0]), DIRECT_BOUNDS[1], self.max_lr)

    def rate(self, step: int) -> float:
        return self.level

    def back_off(self, factor: float) -> None:
        self._set(self.level / factor)

    def _features(self, reading: Reading) -> list[float]:
        now, weight, val_loss = reading.predictions, reading.output_weight, reading.val_loss
        assert now is not None
        assert weight is not None
        assert val_loss is not None
        before, self.predictions = self.predictions, now
        losses = [loss for loss in reading.losses if math.isfinite(loss)]
        with np.errstate(all="ignore"):  # a diverged trainee's weights overflow
            return [
                float(np.mean(losses)) if losses else val_loss,
                val_loss,
                float(now.var()),
                0.0 if before is None else float((now - before).var()),
                float(weight.mean()),
                float(weight.var()),
                self.level,
            ]


def _scalar(action: Any) -> float:
    value = float(np.asarray(action).item())
    if math.isnan(value):
        raise ValueError("the action is NaN")
    return value
