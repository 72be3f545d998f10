"""The episode driver: the only way from readings to an observation, and from an action to controls.

`PilotLR`, the environments and the sweeps all drive a run through it, guards included, so that a
controller is deployed on exactly what it was trained on.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lrpilot.control.blow_up import BlowUpAlarm
from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.control.overfitting import OverfitBrake
from lrpilot.control.rules import Reading, Rule

BACK_OFF = 4.0
VALIDATIONS = 4  # the latest is compared with the mean of the others


class EpisodeDriver:
    """In turn: `observe`, `act`, and until the window ends `controls` and `advance`."""

    def __init__(self, rule: Rule, back_off: bool) -> None:
        self.rule = rule
        self.alarm = BlowUpAlarm(patient=rule.patient) if back_off else None
        self.brake = OverfitBrake() if back_off and rule.brakes else None
        self.step = 0  # how many the optimizer has taken
        self.losses: list[float] = []  # of the current window
        self.history: list[dict[str, Any]] = []
        self.validations: list[float] = []
        self.first_plan: list[Any] = [rule.total_steps, rule.timetable.open_ended, rule.max_lr]

    def observe(self, reading: Reading) -> np.ndarray:
        reading.losses, reading.validations = self.losses, self.validations
        if self.rule.decision == 1 and any(self.losses):  # the first loss is the features' unit
            reading.losses = list(itertools.dropwhile(lambda loss: loss == 0, self.losses))
        self.rule.end = max(self.rule.end, self.step)  # a decision may come late
        return self.rule.observe(reading)

    def act(
        self, action: Any, agree: Callable[[Any], Any] = lambda action: action, **extra: float
    ) -> None:
        """`agree` gives all ranks one action, since what each has seen may differ."""
        if self.brake is not None:
            self.brake.update(self.losses, self.rule.level, self.rule.progress)
        ceiling = math.inf if self.brake is None else self.brake.ceiling
        action = agree(self.rule.within_reach(action, ceiling))
        if self.worsening:
            action = self.rule.without_climb(action)
        self.rule.act(action, **extra)
        self._record("decision", np.asarray(action).squeeze().tolist())
        if ceiling < math.inf:
            self.history[-1]["ceiling"] = ceiling
        self.losses = []

    def observe_validation(self, loss: float) -> None:
        earlier = [value for value in self.validations if math.isfinite(value)]
        self.validations = [*earlier, loss][-VALIDATIONS:]
        if self.history and math.isfinite(loss):
            self.history[-1]["next_val_loss"] = loss
        if self.brake is not None and loss not in earlier[-1:]:  # a repeat was not measured anew
            self.brake.pending = loss

    @property
    def worsening(self) -> bool:
        """Not against the best so far: one lucky value would hold the level down for good."""
        *earlier, latest = self.validations or [0.0]
        return not math.isfinite(latest) or bool(earlier and latest > statistics.mean(earlier))

    def lacks_gradient(self, reading: Reading, found_elsewhere: bool) -> bool:
        """Whether a decision would be spent on a window in which nothing could be learned."""
        if reading.sample is None or reading.sample[2].any():
            return False
        if self.rule.decision == 1:
            return not found_elsewhere
        return bool(self.losses) and not any(self.losses)

    def wait(self) -> None:
        """In place of `observe` and `act`."""
        self.rule.wait(self.step)
        if self.history[-1]["reason"] != "wait":
            self._record("wait", None)
        self.history[-1]["until"] = self.step
        self.losses, self.alarm = [], self.alarm and BlowUpAlarm(patient=self.rule.patient)

    def replan(self, total_steps: int | None, decay: bool = False) -> None:
        self.rule.replan(self.step, total_steps, decay)
        self._record("decay" if decay else "plan", None)
        self.history[-1]["total_steps"] = total_steps

    def cap(self, max_lr: float) -> None:
        self.rule.max_lr = max_lr
        self._record("max_lr", None)
        self.history[-1]["max_lr"] = max_lr

    @property
    def finished(self) -> bool:
        return self.step >= self.rule.total_steps and not self.rule.timetable.open_ended

    @property
    def decision_due(self) -> bool:
        return self.step >= self.rule.end and not self.finished

    def controls(self) -> Controls:
        """For the next step. Past the run's end the last ones hold."""
        return self.rule.controls(min(self.step, self.rule.total_steps - 1))

    def plan(self) -> list[Controls]:
        """For the rest of the window, unless a guard steps in."""
        return [self.rule.controls(step) for step in range(self.step, self.rule.end)]

    def advance(self, losses: Sequence[float], steps: int = 1) -> bool:
        """Count steps, with the losses that have arrived. Returns whether the plan has changed."""
        self.step += steps
        if self.step <= self.rule.total_steps:
            self.losses += losses
        if self.alarm is None or self.step >= self.rule.total_steps:
            return False
        if rang := any(list(map(self.alarm.rings, losses))):
            self.rule.back_off(BACK_OFF)
            self._record("back-off", None)
        return rang

    def _record(self, reason: str, action: Any) -> None:
        finite, now = [loss for loss in self.losses if math.isfinite(loss)], self.controls()
        entry = {"step": self.step, "reason": reason, "action": action, "level": self.rule.level}
        entry |= {"lr": now.rate, "loss": sum(finite) / len(finite) if finite else None}
        if now.factors != EVEN:
            entry["factors"] = dict(zip(ROLES, now.factors, strict=True))
        self.history.append(entry | ({} if now.momentum is None else {"momentum": now.momentum}))


def replay(driver: EpisodeDriver) -> list[Controls]:
    """The controls of every step so far, worked out again from the history."""
    rule, entries, taken = driver.rule.restarted(), list(reversed(driver.history)), []
    rule.total_steps, rule.timetable.open_ended, rule.max_lr = driver.first_plan
    waits_until = -1
    for step in range(min(driver.step, driver.rule.total_steps)):
        if step <= waits_until:
            rule.wait(step)
        while entries and entries[-1]["step"] == step:
            entry = entries.pop()
            match entry["reason"]:
                case "decision":
                    rule.end = step
                    rule.act(entry["action"])
                case "back-off":
                    rule.back_off(BACK_OFF)
                case "wait":
                    waits_until = entry["until"]
                    rule.wait(step)
                case "max_lr":
                    rule.max_lr = entry["max_lr"]
                case reason:
                    rule.replan(step, entry["total_steps"], reason == "decay")
        taken.append(rule.controls(min(step, rule.total_steps - 1)))
    return taken
