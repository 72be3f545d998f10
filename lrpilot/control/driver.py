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

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.blow_up import BlowUpAlarm
from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.control.guards import guarded
from lrpilot.control.overfitting import OverfitBrake
from lrpilot.control.rules import Reading, Rule
from lrpilot.control.step_size import PROBE, StepGauge

BACK_OFF, _STEEPEST_RISE = 4.0, 10.0
VALIDATIONS = 4  # the latest is compared with the mean of the others

Agree = Callable[[Any], Any]  # gives all ranks one value, since what each has seen may differ


def _alone(value: Any) -> Any:
    return value


class EpisodeDriver:
    """In turn: `observe`, `act`, and until the window ends `controls` and `advance`."""

    def __init__(self, rule: Rule, back_off: bool) -> None:
        self.rule = rule
        self.alarm = self._alarm() if back_off else None
        self.brake = OverfitBrake() if back_off and isinstance(rule, AllControlsRule) else None
        self.gauge = StepGauge(rule.probes > 0) if isinstance(rule, AllControlsRule) else None
        self.step = 0  # how many the optimizer has taken
        self.losses: list[float] = []  # of the current window
        self.history: list[dict[str, Any]] = []
        self.validations: list[float] = []
        self.first_plan: list[Any] = [rule.total_steps, rule.timetable.open_ended, rule.max_lr]

    def _alarm(self) -> BlowUpAlarm:
        if isinstance(self.rule, AllControlsRule):
            return BlowUpAlarm(patient=True, sudden=not self.rule.adaptive)
        return BlowUpAlarm()

    def observe(self, reading: Reading) -> np.ndarray:
        reading.losses, reading.validations = self.losses, self.validations
        if self.rule.decision == 1 and any(self.losses):  # the first loss is the features' unit
            reading.losses = list(itertools.dropwhile(lambda loss: loss == 0, self.losses))
        self.rule.end = max(self.rule.end, self.step)  # a decision may come late
        last = self.history[-1] if self.history else {}
        # A step from just before a deep cut looks too long for its rate. A brittle run needs that
        # caution, since its sample has missed what was unstable.
        early = last.get("step") == self.step and last.get("cut", 0) > BACK_OFF
        if self.gauge and reading.sample is not None and (self.gauge.brittle or not early):
            self.gauge.update(reading, self.rule.level * self.rule.shape(self.rule.end - 1))
        return self.rule.observe(reading)

    def act(self, action: Any, agree: Agree = _alone, **extra: float) -> None:
        rule, guards, factor = self.rule, list[str](), 1.0
        if self.brake is not None:
            self.brake.update(self.losses, rule.level, rule.past_warmup)
        ceiling = math.inf if self.brake is None else self.brake.ceiling
        if isinstance(rule, AllControlsRule):
            action, factor, guards = guarded(rule, action, self.gauge, ceiling, self.worsening)
            *action, factor = agree([*action, factor])
            rule.rescale(factor)
        else:
            action = agree(action)
        if self.worsening:
            wanted, action = action, rule.without_climb(action)
            if not np.array_equal(np.ravel(action), np.ravel(wanted)):
                guards.append("worsening validation")
        rule.act(action, **extra)
        self._record("decision", np.asarray(action).squeeze().tolist(), guards, factor)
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

    def waits(self, reading: Reading, has_gradient: bool, agree: Agree = _alone) -> bool:
        """Before `observe`: whether the window is struck from the plan, with no decision made.

        It is if nothing could be learned in it, or it was SGD's probe. `has_gradient` is about
        all the weights of all ranks, where the reading is about a sample.
        """
        rule, gauge = self.rule, self.gauge
        if reading.sample is None:
            return False
        switched_off = bool(self.losses) and not any(self.losses)
        if not reading.sample[2].any() and (
            switched_off if rule.decision > 1 else not has_gradient
        ):
            rule.wait(self.step)
            if self.history[-1]["reason"] != "wait":
                self._record("wait", None)
        elif gauge is not None and gauge.probing and isinstance(rule, AllControlsRule):
            reading.losses = self.losses
            factor = agree(gauge.end_probe(reading, rule.adaptive)) / PROBE
            rule.motion.begin(reading.matrices[0])  # the probe hides which weights start at zero
            rule.rescale(factor)
            rule.wait(self.step)
            self._record("wait", None, [] if rule.adaptive else ["loss unit"], factor)
        else:
            return False
        self.history[-1]["until"] = self.step
        self.losses, self.alarm = [], self.alarm and self._alarm()
        return True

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
        self.alarm.bounded = self.gauge is not None and self.gauge.saturated
        if rang := any(list(map(self.alarm.rings, losses))):
            # SGD has taken that loss's step already, so the next gradient is longer still.
            rise = 1.0 if self.alarm.bounded else min(self.alarm.rise, _STEEPEST_RISE)
            cut = max(BACK_OFF, rise**2)
            if self.gauge is not None:
                self.gauge.blew_up(self.rule.level * self.rule.shape(self.step), cut)
            self.rule.back_off(cut)
            self._record("back-off", None, ["blow-up"])
            self.history[-1]["cut"] = cut
        return rang

    def _record(
        self, reason: str, action: Any, guards: Sequence[str] = (), factor: float = 1.0
    ) -> None:
        finite, now = [loss for loss in self.losses if math.isfinite(loss)], self.controls()
        entry = {"step": self.step, "reason": reason, "action": action, "level": self.rule.level}
        entry |= {"lr": now.rate, "loss": sum(finite) / len(finite) if finite else None}
        if guards:
            entry["guards"] = list(guards)
        if factor != 1:
            entry["rescaled"] = factor
        if now.factors != EVEN:
            entry["factors"] = dict(zip(ROLES, now.factors, strict=True))
        steered = {"momentum": now.momentum, "weight_decay": now.weight_decay}
        self.history.append(entry | {k: value for k, value in steered.items() if value is not None})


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
            rule.rescale(entry.get("rescaled", 1.0))
            match entry["reason"]:
                case "decision":
                    rule.end = step
                    rule.act(entry["action"])
                case "back-off":
                    rule.back_off(entry.get("cut", BACK_OFF))
                case "wait":
                    waits_until = entry["until"]
                    rule.wait(step)
                case "max_lr":
                    rule.max_lr = entry["max_lr"]
                case reason:
                    rule.replan(step, entry["total_steps"], reason == "decay")
        taken.append(rule.controls(min(step, rule.total_steps - 1)))
    return taken
