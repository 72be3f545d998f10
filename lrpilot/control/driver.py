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
from lrpilot.control.band import MOST_UPDATE_RATIO, PROBE, SLACK, Band, Limits, Measure
from lrpilot.control.blow_up import BlowUpAlarm
from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.control.overfitting import OverfitBrake
from lrpilot.control.rules import Reading, Rule

BACK_OFF = 4.0
VALIDATIONS = 4  # the latest is compared with the mean of the others

Agree = Callable[[Any], Any]  # gives all ranks one value, since what each has seen may differ


def _alone(value: Any) -> Any:
    return value


class EpisodeDriver:
    """In turn: `observe`, `act`, and until the window ends `controls` and `advance`."""

    def __init__(self, rule: Rule, back_off: bool) -> None:
        self.rule = rule
        self.alarm = BlowUpAlarm() if back_off else None
        self.brake = self.band = None
        if isinstance(rule, AllControlsRule):
            self.band = Band(rule.adaptive, probing=rule.probes > 0)
            self.brake = OverfitBrake() if back_off else None
        self.step = 0  # how many the optimizer has taken
        self.losses: list[float] = []  # of the current window
        self.history: list[dict[str, Any]] = []
        self.validations: list[float] = []
        self.first_plan: list[Any] = [rule.total_steps, rule.timetable.open_ended, rule.max_lr]
        self.memorised = 0.0  # see `_overfitting`
        self.not_finite = 0  # losses in the whole run

    def observe(self, reading: Reading) -> np.ndarray:
        reading.losses, reading.validations = self.losses, self.validations
        if self.rule.decision == 1 and any(self.losses):  # the first loss is the features' unit
            reading.losses = list(itertools.dropwhile(lambda loss: loss == 0, self.losses))
        self.rule.end = max(self.rule.end, self.step)  # a decision may come late
        if self.band and reading.sample is not None:
            self.band.read(reading, self.rule.motion.start)
        return self.rule.observe(reading)

    def act(self, action: Any, agree: Agree = _alone, **extra: float) -> None:
        rule, guards, factor = self.rule, list[str](), 1.0
        if self.brake is not None and self.brake.update(self.losses, rule.level, rule.past_warmup):
            self.validations, self.memorised = [], 0.0
        if self.worsening:
            wanted, action = action, rule.without_climb(action)
            if not np.array_equal(np.ravel(action), np.ravel(wanted)):
                guards.append("worsening validation")
        if isinstance(rule, AllControlsRule):
            action, factor = self._guarded(rule, action, guards)
            share = self._overfitting(rule)
            if rule.plain_decay and rule.decay_unit and self.band.largest_weight:
                share = min(share, 0.5 / self.band.largest_weight / rule.full_decay())
            *action, factor, rule.overfitting = agree([*action, factor, share])
            rule.rescale(factor)
        else:
            action = agree(action)
        rule.act(action, **extra)
        self._record("decision", np.asarray(action).squeeze().tolist(), guards, factor)
        if self.brake is not None and self.brake.ceiling < math.inf:
            self.history[-1]["ceiling"] = self.brake.ceiling
        if isinstance(rule, AllControlsRule) and rule.decay_unit is not None:
            self.history[-1]["overfitting"] = rule.overfitting
        self.losses = []

    def _guarded(
        self, rule: AllControlsRule, action: Any, guards: list[str]
    ) -> tuple[list[float], float]:
        """The action within the guards' bounds, and a factor that the level takes at once."""
        assert self.band is not None
        if self.band.probing:
            return rule.moved(action, 1.0)[0], PROBE
        band, (wanted, offset) = self.band, rule.level_after(action)
        level, cause = wanted, ""
        if rule.has_climbed and not self.worsening:
            now = rule.level * math.exp(rule.offsets.get("level_offset", 0.0))
            floor = band.lowest_level(now, min(rule.planned_steps, self.step + rule.steps_in_sight))
            floor = min(floor * (1 - self._overfitting(rule)), rule.max_lr) / offset
            if floor > level:
                level, cause = floor, "short step"
        ratio = rule.weights.reach(rule.level) if band.weight_norm else 0.0
        ceilings = {
            "long step": band.highest_level(self.momentum) / offset,
            "step bound": rule.level * max(1.0, MOST_UPDATE_RATIO / ratio) if ratio else math.inf,
            "overfitting": self.brake.ceiling if self.brake else math.inf,
        }
        for name, ceiling in ceilings.items():
            if ceiling < level:
                level, cause = ceiling, name
        guards += [cause] * bool(cause)
        if level > max(wanted, rule.bounds[1]):  # which `rescale` widens
            return rule.moved(action, 1.0)[0], level / wanted
        return rule.moved(action, level / wanted)

    def _overfitting(self, rule: AllControlsRule) -> float:
        """From 0 to 1: how much of the training loss's fall has come from seeing batches again.

        A step lowers the loss of its own batch by its drop, and that shows when the batch returns.
        """
        repeats = rule.steps_per_epoch and self.step >= rule.steps_per_epoch
        if self.brake is not None and self.brake.brakes:
            return 1.0
        return min(1.0, self.memorised) * (1 - 1 / max(1, rule.steps_per_epoch)) if repeats else 0.0

    def observe_validation(self, loss: float) -> None:
        earlier = [value for value in self.validations if math.isfinite(value)]
        self.validations = [*earlier, loss][-VALIDATIONS:]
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
        rule, band = self.rule, self.band
        if reading.sample is None:
            return False
        switched_off = bool(self.losses) and not any(self.losses)
        if not reading.sample[2].any() and (
            switched_off if rule.decision > 1 else not has_gradient
        ):
            rule.wait(self.step)
            if self.history[-1]["reason"] != "wait":
                self._record("wait", None)
        elif band is not None and band.probing and isinstance(rule, AllControlsRule):
            band.read(reading, None)
            level = 0.0 if rule.adaptive else band.first_level(reading)
            factor = agree(level / rule.level or 1 / PROBE)
            self.band = Band(rule.adaptive, pretrained=band.pretrained)
            rule.motion.begin(reading.matrices[0])  # the probe hides which weights start at zero
            rule.rescale(factor)
            rule.wait(self.step)
            self._record("wait", None, [], factor)
        else:
            return False
        self.history[-1]["until"] = self.step
        self.losses, self.alarm = [], self.alarm and BlowUpAlarm()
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

    @property
    def momentum(self) -> float:
        return self.rule.momentum(min(self.step, self.rule.total_steps - 1))

    def limits(self) -> Limits:
        return self.band.limits(self.momentum) if self.band else Limits()

    def advance(self, measures: Sequence[Measure], steps: int = 1) -> bool:
        """Count steps, with the measures that have arrived. Returns whether the plan changed."""
        self.step += steps
        losses = [measure.loss for measure in measures if measure.loss is not None]
        self.not_finite += sum(not math.isfinite(loss) for loss in losses)
        if self.step <= self.rule.total_steps:
            self.losses += losses
        for measure in measures if self.band else ():
            self.band.update(measure, self.rule.planned_steps)
        if self.step >= self.rule.total_steps:
            return False
        if self.alarm and any(list(map(self.alarm.rings, measures))):
            self.rule.back_off(BACK_OFF)
            self._record("back-off", None, ["blow-up"])
            return True
        return isinstance(self.rule, AllControlsRule) and self._bound(self.rule, steps)

    def _bound(self, rule: AllControlsRule, steps: int) -> bool:
        """Lower the level at once if the latest steps show that the next would be too long."""
        band, rate = self.band, rule.rate(self.step)
        assert band is not None
        if rule.steps_per_epoch and band.loss_scale:
            self.memorised += steps * rate * band.drop / band.loss_scale / rule.steps_per_epoch
        excess = rate / rule.shape(self.step) / band.highest_level(self.momentum)
        if excess <= SLACK or self.step >= rule.end:
            return False
        most = rule.level_at(self.step) / excess
        rule.limit(most)
        self._record("bound", None, ["long step"])
        self.history[-1]["most"] = most
        return True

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
                    rule.end, rule.overfitting = step, entry.get("overfitting", 1.0)
                    rule.act(entry["action"])
                case "back-off":
                    rule.back_off(entry.get("cut", BACK_OFF))
                case "bound":
                    rule.limit(entry["most"])
                case "wait":
                    waits_until = entry["until"]
                    rule.wait(step)
                case "max_lr":
                    rule.max_lr = entry["max_lr"]
                case reason:
                    rule.replan(step, entry["total_steps"], reason == "decay")
        taken.append(rule.controls(min(step, rule.total_steps - 1)))
    return taken
