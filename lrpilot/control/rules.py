"""What all rules share: the reading of a window, and where in the run the windows lie."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from lrpilot.control.controls import Controls
from lrpilot.control.features import LEVEL_FEATURES, NETWORK_FEATURES, Features
from lrpilot.control.timetable import (
    OPEN_DECISIONS,
    OPEN_STEPS,
    PROMPT_PROGRESS,
    PROMPT_STEPS,
    WARMUP_SHARE,
    Timetable,
)

OBSERVATION_BOUND = 1e6
_CAUGHT_UP = 0.6  # the share of its decisions after which a long run has its usual windows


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
    pretrained: bool = False  # whether the weights that learn came from an earlier training

    @property
    def matrices(self) -> np.ndarray:
        """The sample without its rows of gains and biases."""
        assert self.sample is not None
        assert self.weights_per_sample is not None
        return self.sample[:, : len(self.weights_per_sample)].astype(np.float64)

    def whole(self, values: np.ndarray) -> float:
        """From [matrices, coordinates] of the sample, an estimate of the sum over all weights."""
        assert self.weights_per_sample is not None
        return float(self.weights_per_sample @ values.sum(axis=1))


@dataclass
class Rule(ABC):
    feature_names: ClassVar[tuple[str, ...]] = LEVEL_FEATURES
    observes_validation: ClassVar[bool] = False  # if not, it observes a sample of the weights
    usual_bounds: ClassVar[tuple[float, float]]  # of the level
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
    scale: float = field(default=1.0, kw_only=True)  # all that `rescale` has done

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.usual_bounds
        return low * min(1.0, self.scale), high * max(1.0, self.scale)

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

    @property
    def past_warmup(self) -> bool:
        """Or in a long run, past as many decisions: by then the level has been found."""
        return max(self.progress, self._share_at(self.decision)) > WARMUP_SHARE

    @property
    def has_climbed(self) -> bool:
        """Whether there have been decisions enough to reach an ordinary level."""
        return self._share_at(self.decision) >= PROMPT_PROGRESS

    @property
    def steps_in_sight(self) -> int:
        """Those that are left, but fewer in a run that may be stopped at any time."""
        left = self.total_steps - self.end
        unsure = self.timetable.open_ended or self.timetable.hurries(self.planned_steps)
        return min(left, max(100, self.end)) if unsure else left

    def shape(self, step: int) -> float:
        """The base schedule, which the level multiplies."""
        return self.timetable.shape(step, self.total_steps)

    def _share_at(self, decision: int) -> float:
        return min(1.0, decision / self.decisions) ** self.window_power

    def _window_end(self, decision: int) -> int:
        horizon: float = self.planned_steps
        if self.timetable.hurries(self.planned_steps):
            early = (_CAUGHT_UP - decision / self.decisions) / (_CAUGHT_UP - PROMPT_PROGRESS**0.5)
            horizon *= (PROMPT_STEPS / horizon) ** min(1.0, max(0.0, early))
        return self.timetable.waited + round(self._share_at(decision) * horizon)

    def _stage(self) -> tuple[float, float]:
        """The progress and the share of decisions made, as a pair that a short run also meets."""
        if not self.timetable.hurries(self.planned_steps):
            return self.progress, self.decision / self.decisions
        start = min((self.end - self.timetable.waited) / PROMPT_STEPS, PROMPT_PROGRESS)
        return max(start, self.progress), math.sqrt(max(start, self.progress))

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

    def momentum(self, step: int) -> float:
        """By which a step's drop is judged, where a band does so."""
        return 0.0

    def controls(self, step: int) -> Controls:
        """Those of a step in the current window."""
        return Controls(self.rate(step))

    @abstractmethod
    def act(self, action: Any) -> None:
        """Take a decision and open its window."""

    def rescale(self, factor: float) -> None:
        """Multiply the level at once, and widen its bounds as far."""
        self.scale, self.level = self.scale * factor, self.level * factor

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
        timetable = Timetable(flat=self.timetable.flat, prompt=self.timetable.prompt)
        start: Any = {"level": self.first_level, "scale": 1.0, "decision": 0, "begin": 0, "end": 0}
        return dataclasses.replace(self, timetable=timetable, **start)


def scalar(action: Any) -> float:
    value = float(np.asarray(action).item())
    if math.isnan(value):
        raise ValueError("the action is NaN")
    return value
