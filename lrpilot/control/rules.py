"""How an action becomes controls, and how a stretch of training becomes an observation."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from lrpilot.control.controls import Controls
from lrpilot.control.features import LEVEL_FEATURES, NETWORK_FEATURES, Features, LossFeatures
from lrpilot.control.timetable import (
    OPEN_DECISIONS,
    OPEN_STEPS,
    WARMUP_SHARE,  # noqa: F401
    Timetable,
    warmup_and_decay,  # noqa: F401
)
from lrpilot.control.weight_features import MotionFeatures

START_LEVEL = 1e-5
LEVEL_BOUNDS = (1e-9, 30.0)
DIRECT_BOUNDS = (1e-6, 0.1)
OBSERVATION_BOUND = 1e6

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
    validations: Sequence[float] = ()  # the latest that the user has handed over


@dataclass
class Rule(ABC):
    feature_names: ClassVar[tuple[str, ...]]
    observes_validation: ClassVar[bool] = False  # if not, it observes a sample of the weights
    patient: ClassVar[bool] = False  # see `BlowUpAlarm`
    brakes: ClassVar[bool] = False  # see `OverfitBrake`
    bounds: ClassVar[tuple[float, float]]  # of the level
    window_power: ClassVar[int]  # windows end at this power of the share of decisions made

    total_steps: int
    decisions: int
    action_range: float
    first_level: float
    level: float
    max_lr: float = math.inf
    decision: int = 0  # how many have been made
    begin: int = 0  # the current window is steps [begin, end)
    end: int = 0
    timetable: Timetable = field(default_factory=Timetable, kw_only=True)

    @property
    def finished(self) -> bool:
        """Whether the current window is the last."""
        return self.end >= self.total_steps and not self.timetable.open_ended

    @property
    def planned_steps(self) -> int:
        return self.total_steps - self.timetable.waited

    @property
    def progress(self) -> float:
        """The share of the run that is done at the window's end."""
        return (self.end - self.timetable.waited) / self.planned_steps

    def shape(self, step: int) -> float:
        """The base schedule, which the level multiplies."""
        return self.timetable.shape(step, self.total_steps)

    def _share_at(self, decision: int) -> float:
        return min(1.0, decision / self.decisions) ** self.window_power

    def _window_end(self, decision: int) -> int:
        return self.timetable.waited + round(self._share_at(decision) * self.planned_steps)

    def _recede(self, step: int) -> None:
        """Move an open-ended run's horizon, so that `step` is no further on than its held share."""
        held, waited = max(1, int(OPEN_DECISIONS * self.decisions)), self.timetable.waited
        share = min(self._share_at(held), OPEN_DECISIONS)
        self.total_steps = waited + max(OPEN_STEPS, math.ceil((step - waited) / share))
        self.decision = min(self.decision, held)

    def _open_window(self) -> None:
        if self.timetable.open_ended:
            self._recede(self.end)
        self.decision += 1
        self.begin, self.end = self.end, max(self.end + 1, self._window_end(self.decision))

    def replan(self, step: int, total_steps: int | None, decay: bool = False) -> None:
        """Go on from `step` as a run of this length would. `decay` lets the rate only fall."""
        height = self.shape(max(self.timetable.waited, min(step, self.total_steps) - 1))
        self.timetable.open_ended = total_steps is None
        if total_steps is None:
            self._recede(step)
        else:
            self.total_steps = total_steps
        self.timetable.bend(step, height, self.total_steps, decay)
        self.decision = next(d for d in range(1, self.decisions + 1) if self._window_end(d) > step)
        end = self._window_end(self.decision)
        if step >= self.end:
            self._settle()
        self.end = min(self.end, end) if self.begin < step < self.end else end

    def wait(self, step: int) -> None:
        """Strike the window up to `step` from the plan, and look again after one more step."""
        self.timetable.waited += step - self.begin
        self.begin, self.end = step, step + 1
        if self.timetable.open_ended:
            self._recede(step)
        self._settle()

    def _settle(self) -> None:  # noqa: B027
        """End the change that a decision spreads over its window."""

    def window_rates(self) -> list[float]:
        return [self.rate(step) for step in range(self.begin, self.end)]

    def controls(self, step: int) -> Controls:
        """Those of a step in the current window."""
        return Controls(self.rate(step))

    @abstractmethod
    def act(self, action: Any) -> None:
        """Take a decision and open its window."""

    def within_reach(self, action: Any, ceiling: float = math.inf) -> Any:
        """The nearest action whose steps suit the weights, and whose level heeds the ceiling."""
        return action

    @abstractmethod
    def without_climb(self, action: Any) -> Any:
        """The nearest action that does not raise the level."""

    @abstractmethod
    def rate(self, step: int) -> float:
        """The rate of a step in the current window."""

    @abstractmethod
    def back_off(self, factor: float) -> None:
        """Divide the rate at once, for the rest of the run."""

    @abstractmethod
    def _features(self, reading: Reading) -> Features: ...

    def observe(self, reading: Reading) -> np.ndarray:
        """The observation after the current window, or the first one if there has been none."""
        features = dict.fromkeys(self.feature_names, 0.0) | self._features(reading)
        values = np.nan_to_num(np.array(list(features.values()), dtype=np.float64))
        return values.clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)

    def restarted(self) -> "Rule":
        """The same rule before its first decision, to replay a run's actions on."""
        timetable = Timetable(flat=self.timetable.flat)
        return dataclasses.replace(
            self, level=self.first_level, decision=0, begin=0, end=0, timetable=timetable
        )


@dataclass
class LevelRule(Rule):
    """`LRPilot-v0`: the action scales the level of the base schedule."""

    feature_names: ClassVar[tuple[str, ...]] = LEVEL_FEATURES
    bounds = LEVEL_BOUNDS
    window_power = 2  # the level must be found early, and then matters less

    adaptive: bool = True
    previous_level: float = 0.0
    last_action: float = 0.0
    loss: LossFeatures = field(default_factory=LossFeatures)
    motion: MotionFeatures = field(default_factory=MotionFeatures)

    def act(self, action: Any) -> None:
        self._open_window()
        self.previous_level = self.level = min(self.level, self.max_lr)
        wanted = self.level * self.action_range ** min(1.0, max(-1.0, _scalar(action)))
        self.level = min(max(wanted, LEVEL_BOUNDS[0]), LEVEL_BOUNDS[1], self.max_lr)
        self.last_action = math.log(self.level / self.previous_level, self.action_range)

    def without_climb(self, action: Any) -> Any:
        return min(_scalar(action), 0.0)

    def _settle(self) -> None:
        self.previous_level = self.level

    def _share(self, step: int) -> float:
        """A decision takes effect bit by bit, over its window."""
        return min(1.0, (step + 1 - self.begin) / (self.end - self.begin))

    def rate(self, step: int) -> float:
        level = self.previous_level * (self.level / self.previous_level) ** self._share(step)
        return min(level * self.shape(step), self.max_lr)

    def _boosts(self, roles: Sequence[str | None]) -> np.ndarray | None:
        """See `MotionFeatures.update`."""
        return None

    def back_off(self, factor: float) -> None:
        lowest = min(self.level, self.previous_level) / factor
        self.level = self.previous_level = max(lowest, LEVEL_BOUNDS[0])

    def _features(self, reading: Reading) -> Features:
        steps = self.end - self.begin
        features = self.loss.update(reading.losses) | {
            "progress": self.progress,
            "decision_share": self.decision / self.decisions,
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


@dataclass
class DirectRule(Rule):
    """Xu et al. 2019 (arXiv 1909.09712): the action scales the rate itself."""

    feature_names = DIRECT_FEATURES
    observes_validation = True
    bounds = DIRECT_BOUNDS
    window_power = 1

    discrete: bool = True
    predictions: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.timetable.flat = True
        self._set(self.level)

    def act(self, action: Any, noise: float = 0.0) -> None:
        self._open_window()
        up, down = self.action_range, 1 / self.action_range
        value = _scalar(action)
        if self.discrete and value not in (0, 1, 2):
            raise ValueError(f"the action must be 0, 1 or 2, not {action!r}")
        factor = (up, down, 1.0)[int(value)] if self.discrete else min(up, max(down, value))
        self._set(self.level * factor + noise)

    def without_climb(self, action: Any) -> Any:
        value = _scalar(action)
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


def _scalar(action: Any) -> float:
    value = float(np.asarray(action).item())
    if math.isnan(value):
        raise ValueError("the action is NaN")
    return value
