"""The episode driver: the only way from readings to an observation, and from an action to controls.

`PilotLR`, the environments and the sweeps all drive a run through it, guards included, so that a
controller is deployed on exactly what it was trained on.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.control.loss_watch import BlowUpAlarm
from lrpilot.control.rules import Reading, Rule

BACK_OFF = 4.0


class EpisodeDriver:
    """In turn: `observe`, `act`, and until the window ends `controls` and `advance`."""

    def __init__(self, rule: Rule, back_off: bool) -> None:
        self.rule, self.alarm = rule, BlowUpAlarm() if back_off else None
        self.step = 0  # how many the optimizer has taken
        self.losses: list[float] = []  # of the current window
        self.history: list[dict[str, Any]] = []

    def observe(self, reading: Reading) -> np.ndarray:
        reading.losses = self.losses
        return self.rule.observe(reading)

    def act(self, action: Any, **extra: float) -> None:
        self.rule.act(action, **extra)
        self._record("decision", np.asarray(action).squeeze().tolist())
        self.losses = []

    @property
    def decides_after_next_step(self) -> bool:
        return self.step + 1 == self.rule.end and not self.rule.finished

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
    for step in range(min(driver.step, rule.total_steps)):
        while entries and entries[-1]["step"] == step:
            action = entries.pop()["action"]
            rule.back_off(BACK_OFF) if action is None else rule.act(action)
        taken.append(rule.controls(step))
    return taken
