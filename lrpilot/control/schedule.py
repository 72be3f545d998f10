"""Turns a controller's actions into the rate, the momentum and the weight decay of every step.

    rate = level * warm-up and decay * offset * the role's factor

A *decision* multiplies the level, and sets the rest afresh. It takes effect bit by bit over its
*window*: the steps until the next decision.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lrpilot.control.controls import ACTIONS, CONTROLS, EVEN, ROLES

WARMUP_SHARE = 0.1
START_LEVEL = 1e-5
LEVEL_BOUNDS, DIRECT_BOUNDS = (1e-9, 30.0), (1e-6, 0.1)
# An open-ended run is planned as OPEN_STEPS long. After half its decisions, total_steps is kept at
# four times the steps taken, so that `progress` stays at a value which training has shown.
OPEN_STEPS, OPEN_DECISION_SHARE = 500, 0.5
# A long run may be stopped at any time, so it starts like one of QUICK_STEPS. At QUICK_PROGRESS of
# that run its shape holds, until its own warm-up passes it.
QUICK_STEPS, QUICK_PROGRESS = 1200, 0.04
_CAUGHT_UP = 0.6  # the share of its decisions after which a long run has its usual windows
# Weight decay times a typical weight's size. The best falls as one over the steps in a pass (Wang
# and Aitchison, arXiv 2405.13698).
_DECAY, _SHORTEST_PASS, _USUAL_PASSES = 1.2, 10, 20


def warmup_and_decay(step: int, total_steps: int) -> float:
    """The base schedule: linear up to 1 over a tenth of the run, then linear towards 0."""
    warmup = max(1, round(WARMUP_SHARE * total_steps))
    return min((step + 1) / warmup, (total_steps - step) / (total_steps - warmup + 1))


def stretch_at(progress: Any, stretches: int) -> np.ndarray:
    """Which of a run's equal stretches begins at or before this share of it."""
    return (np.asarray(progress) * stretches + 1e-5).astype(np.int64).clip(0, stretches - 1)


class Controls(NamedTuple):
    """The settings of one optimizer step."""

    rate: float
    factors: tuple[float, ...] = EVEN  # on the rate, for each of ROLES
    momentum: float | None = None  # None keeps the optimizer's own
    weight_decay: float | None = None  # of the matrices; likewise
    decay_boost: float = 1.0  # which `weight_decay` includes: see `WhitenedAdamW._add_decay`

    def rate_of(self, role: str | None, scale: float = 1.0, most: float = math.inf) -> float:
        """Of a group, which may have a factor of its own. `most` is the user's `max_lr`."""
        rate = self.rate * self.factors[ROLES.index(role)] if role in ROLES else self.rate
        return min(rate * scale, most)


class OptimizerTraits(NamedTuple):
    """All that a controller is told of the optimizer and of its first weights."""

    rate: float = 1e-3  # untuned: the one that it is built with
    adaptive: bool = True  # the size of its step is independent of the gradient's
    momentum: float | None = None  # its own, if that is steered
    has_roles: bool = False
    first_momentum: float = 0.0  # its own in any case
    gain_boost: float = 1.0  # on the rate of that role
    decay_unit: float | None = None  # one over a typical weight, if the weight decay is steered
    plain_steps: int = 0  # that an adaptive optimizer first takes as SGD does
    is_sgd: bool = False  # its step is the rate times the gradient
    is_pilot: bool = False
    pretrained: bool = False  # the weights that learn
    adapts: bool = False  # frozen weights that they work with are, as under LoRA
    classifies: bool = False  # the model ends in a softmax; known to Pilot alone


@dataclass
class Schedule:
    """`kind` is "all" controls, the "level" alone, or "direct": the level is the rate itself."""

    kind: str
    traits: OptimizerTraits
    total_steps: int
    decisions: int
    action_range: float  # the most that one decision multiplies the level by
    first_level: float
    steps_per_epoch: float | None = None
    max_lr: float = math.inf
    open_ended: bool = False
    discrete: bool = False  # a direct action chooses between up, down and keep
    quick_start: bool = True  # see QUICK_STEPS
    calibration_steps: int = 0  # first steps, taken at next to no rate, which show the loss's unit
    # The fields from here on change as the run goes.
    level: float = 0.0
    previous_level: float = 0.0
    # Logs of each control over its neutral value. One that is missing is neutral.
    offsets: dict[str, float] = field(default_factory=dict)
    previous_offsets: dict[str, float] = field(default_factory=dict)
    decay_share: float = 1.0  # of `full_weight_decay`: as much as the run's overfitting calls for
    decay_boost: float = 1.0  # a further factor, once the data is being memorised
    last_action: float = 0.0
    scale: float = 1.0  # all that `rescale` has done
    decision: int = 0  # how many have been made
    begin: int = 0  # the current window is steps [begin, end)
    end: int = 0
    waited: int = 0  # steps without a gradient, which are no part of the plan
    turn: int = 0  # the step at which the plan last changed
    height: float = 0.0  # the shape just before the turn
    ramp: int = 0  # steps from the turn until the new plan is met
    cooling_down: bool = False  # straight from the turn to the end

    def controls(self, step: int) -> Controls:
        """Those of a step in the current window. Past the run's end the last ones hold."""
        step, traits = min(step, self.total_steps - 1), self.traits
        share, before, after = self._share(step), self.previous_offsets, self.offsets
        value = dict.fromkeys(CONTROLS, 1.0)
        for name, new in after.items():
            old = before.get(name, 0.0)
            value[name] = math.exp(old + share * (new - old))
        value["gain"] *= traits.gain_boost if traits.adaptive else 1
        offset, momentum = value["level_offset"], None
        if traits.momentum is not None:
            momentum = traits.momentum ** (1 / value["momentum"])  # scales its time constant
            if not traits.adaptive:  # SGD sums the gradients that Adam averages
                offset *= (1 - momentum) / (1 - traits.momentum)
        decay = self.decay_share * self.decay_boost * value["decay"] * self.full_weight_decay
        return Controls(
            min(self.base_rate(step) * offset, self.bounds[1], self.max_lr),
            tuple(value[role] for role in ROLES) if traits.has_roles else EVEN,
            momentum,
            traits.decay_unit and decay,
            self.decay_boost,
        )

    def base_rate(self, step: int) -> float:
        return min(self.level_at(step) * self.shape(step), self.max_lr)

    def level_at(self, step: int) -> float:
        return self.previous_level * (self.level / self.previous_level) ** self._share(step)

    def _share(self, step: int) -> float:
        return min(1.0, (step + 1 - self.begin) / max(1, self.end - self.begin))

    def shape(self, step: int) -> float:
        """The warm-up and decay, bent wherever the run's length has changed."""
        if self.cooling_down:
            return self.height * (self.total_steps - step) / (self.total_steps - self.turn + 1)
        planned = self._planned_shape(step)
        if step >= self.turn + self.ramp:
            return planned
        share = (step + 1 - self.turn) / self.ramp
        return min(planned, self.height + share * (planned - self.height))

    def _planned_shape(self, step: int) -> float:
        taken = step - self.waited
        if self.kind == "direct":
            return 1.0
        if self.open_ended:
            return warmup_and_decay(
                min(taken, round(OPEN_DECISION_SHARE**2 * OPEN_STEPS)), OPEN_STEPS
            )
        shape = warmup_and_decay(taken, self.planned_steps)
        if self.starts_quickly and taken < WARMUP_SHARE * self.planned_steps:
            return max(shape, min((taken + 1) / QUICK_STEPS, QUICK_PROGRESS) / WARMUP_SHARE)
        return shape

    @property
    def full_weight_decay(self) -> float:
        steps = self.steps_per_epoch or self.planned_steps / _USUAL_PASSES
        return _DECAY / max(steps, _SHORTEST_PASS) * (self.traits.decay_unit or 0.0)

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = DIRECT_BOUNDS if self.kind == "direct" else LEVEL_BOUNDS
        return low * min(1.0, self.scale), high * max(1.0, self.scale)

    @property
    def planned_steps(self) -> int:
        return self.total_steps - self.waited

    @property
    def starts_quickly(self) -> bool:
        return self.quick_start and not self.open_ended and self.planned_steps > QUICK_STEPS

    @property
    def in_last_window(self) -> bool:
        return self.end >= self.total_steps and not self.open_ended

    @property
    def progress(self) -> float:
        """The share of the run that is done at the window's end."""
        return (self.end - self.waited) / self.planned_steps

    def share_at(self, decision: int) -> float:
        """Of the run. The level must be found early, and then matters less."""
        return min(1.0, decision / self.decisions) ** (1 if self.kind == "direct" else 2)

    def _window_end(self, decision: int) -> int:
        horizon: float = self.planned_steps
        if self.starts_quickly:
            early = (_CAUGHT_UP - decision / self.decisions) / (_CAUGHT_UP - QUICK_PROGRESS**0.5)
            horizon *= (QUICK_STEPS / horizon) ** min(1.0, max(0.0, early))
        return self.waited + round(self.share_at(decision) * horizon)

    def _recede(self, step: int) -> None:
        """Move an open-ended run's horizon, so that `step` is no further on than its held share."""
        held = max(1, int(OPEN_DECISION_SHARE * self.decisions))
        share = min(self.share_at(held), OPEN_DECISION_SHARE)
        self.total_steps = self.waited + max(OPEN_STEPS, math.ceil((step - self.waited) / share))
        self.decision = min(self.decision, held)

    def numbers(self, action: Any) -> list[float]:
        values = np.asarray(action, dtype=np.float64).ravel().tolist()
        count = len(ACTIONS) if self.kind == "all" else 1
        if len(values) != count or any(map(math.isnan, values)):
            raise ValueError(f"the action must be {count} numbers, none of them NaN: {action!r}")
        if self.discrete and values[0] not in (0, 1, 2):
            raise ValueError(f"the action must be 0, 1 or 2, not {action!r}")
        return values

    def asked_by(self, action: Any) -> tuple[float, dict[str, float]]:
        """An action's factor on the level, and its offsets."""
        (first, *rest), most = self.numbers(action), self.action_range
        if self.discrete:
            return (most, 1 / most, 1.0)[int(first)], {}
        if self.kind == "direct":
            return min(most, max(1 / most, first)), {}
        named = zip(CONTROLS, np.clip(rest, -1, 1).tolist(), strict=False)
        return most ** min(1.0, max(-1.0, first)), {n: CONTROLS[n].span * a for n, a in named}

    def act(self, action: Any, noise: float = 0.0) -> None:
        """Take a decision, and open its window. `noise` is added to the level."""
        factor, offsets = self.asked_by(action)
        self.previous_offsets, self.offsets = self.offsets if self.decision else offsets, offsets
        if self.open_ended:
            self._recede(self.end)
        self.decision += 1
        self.begin, self.end = self.end, max(self.end + 1, self._window_end(self.decision))
        if self.calibration_steps and self.decision == 1:
            self.end = max(1, min(self.calibration_steps, self.total_steps // 2))
        before, (low, high) = min(self.level, self.max_lr), self.bounds
        self.level = min(max(before * factor + noise, low), high, self.max_lr)
        self.previous_level = self.level if self.kind == "direct" else before
        self.last_action = math.log(self.level / before, self.action_range)

    def rescale(self, factor: float) -> None:
        """Multiply the level at once, and widen its bounds as far."""
        self.scale, self.level = self.scale * factor, self.level * factor
        self.previous_level *= factor

    def back_off(self, factor: float) -> None:
        self.limit(max(min(self.level, self.previous_level) / factor, self.bounds[0]))

    def limit(self, level: float) -> None:
        """From now on, and for the rest of the window."""
        self.level, self.previous_level = min(self.level, level), min(self.previous_level, level)

    def replan(self, step: int, total_steps: int | None, decay: bool = False) -> None:
        """Go on from `step` as a run of this length would. `decay` lets the rate only fall."""
        height = self.shape(max(self.waited, min(step, self.total_steps) - 1))
        self.open_ended = total_steps is None
        if total_steps is None:
            self._recede(step)
        else:
            self.total_steps = total_steps
        # From its height the shape climbs to that of the new length, or else falls to its end.
        taken, self.turn, self.height = step - self.waited, step, height
        above = taken >= WARMUP_SHARE * self.planned_steps and height > self._planned_shape(step)
        self.cooling_down = taken > 0 and not self.open_ended and (decay or above)
        self.ramp = round(WARMUP_SHARE * (self.total_steps - step)) if taken else 0
        self.decision = next(d for d in range(1, self.decisions + 1) if self._window_end(d) > step)
        end = self._window_end(self.decision)
        if step >= self.end:
            self.previous_level, self.previous_offsets = self.level, self.offsets
        self.end = min(self.end, end) if self.begin < step < self.end else end

    def wait(self, step: int) -> None:
        """Strike the window up to `step` from the plan, and look again after one more step."""
        self.waited += step - self.begin
        self.begin, self.end = step, step + 1
        if self.open_ended:
            self._recede(step)
        self.previous_level, self.previous_offsets = self.level, self.offsets

    def restarted(self) -> "Schedule":
        """As it was before its first decision."""
        names = [each.name for each in dataclasses.fields(self)]
        settings = {name: getattr(self, name) for name in names[: names.index("level")]}
        return Schedule(**settings, level=self.first_level, previous_level=self.first_level)
