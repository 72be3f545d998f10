"""The controller: signals go in, and the next step's settings come out. It knows no optimizer.

`Pilot`, `PilotLR` and the environments all run on it, guards included, so an actor is deployed on
exactly what it was trained on.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lrpilot.control.controls import CONTROLS, EVEN, ROLES
from lrpilot.control.features import Observer, Reading, step_features
from lrpilot.control.formulations import as_steered
from lrpilot.control.guards import CALIBRATION, SLACK, Band, BlowUpAlarm, Limits, Signals
from lrpilot.control.overfitting import Memorising, Validation, overconfidence
from lrpilot.control.schedule import (
    QUICK_PROGRESS,
    WARMUP_SHARE,
    Controls,
    OptimizerTraits,
    Schedule,
)

if TYPE_CHECKING:  # it imports torch, which `--help` should not wait for
    from lrpilot.control.actor import Actor

BACK_OFF = 4.0  # a blow-up divides the level by this
_CARRIED = 8  # steps of a window that also count in the next, since the first ones are so short
_MOST_BRAKE = 2.0  # memorising divides PilotLR's level by at most this, at one decision
_LEAST_SHARE = 0.25  # see `Controller._phase`

Agree = Callable[[Any], Any]  # gives all ranks one value, since what each has seen may differ


def alone(value: Any) -> Any:
    return value


class Controller:
    """After each step call `update`, and then `decide` if `decision_due`.

    An environment has no actor, and calls the parts of `decide` itself.
    """

    def __init__(self, schedule: Schedule, back_off: bool, actor: "Actor | None" = None) -> None:
        self.schedule, self.observer, self.validation = schedule, Observer(), Validation()
        self.memorising = Memorising()
        self.band = (
            Band(calibrating=schedule.calibration_steps > 0) if schedule.kind == "all" else None
        )
        self.alarm = BlowUpAlarm() if back_off else None
        self.actor, self.memory = actor, actor.initial_state(1) if actor else None
        self.step = 0  # how many the optimizer has taken
        self.losses: list[float] = []  # of the current window
        self.measures: list[list[float]] = []  # likewise: see `step_features`
        self.history: list[dict[str, Any]] = []
        self.first_plan: list[Any] = [schedule.total_steps, schedule.open_ended, schedule.max_lr]
        self.phase_start = 0  # where the loss last rose clearly, as by pruning or a new loss
        self.not_finite = 0  # losses in the whole run
        self.not_finite_in_a_row = 0
        self._controls: Controls | None = None

    def controls(self) -> Controls:
        """For the next step."""
        self._controls = self._controls or self.schedule.controls(self.step)
        return self._controls

    def plan(self) -> list[Controls]:
        """For the rest of the window, unless a guard steps in."""
        return [self.schedule.controls(step) for step in range(self.step, self.schedule.end)]

    def limits(self) -> Limits:
        return self.band.limits(self.schedule.traits, self.momentum) if self.band else Limits()

    @property
    def momentum(self) -> float:
        return self.controls().momentum or self.schedule.traits.first_momentum

    @property
    def finished(self) -> bool:
        return self.step >= self.schedule.total_steps and not self.schedule.open_ended

    @property
    def decision_due(self) -> bool:
        return self.step >= self.schedule.end and not self.finished

    @property
    def may_go_back(self) -> bool:
        return self.alarm is not None and not self.finished

    def decides_after(self, steps: int) -> bool:
        return self.step + steps >= self.schedule.end and not self.schedule.in_last_window

    def update(self, signals: Sequence[Signals], steps: int = 1) -> bool:
        """Count steps, with the signals that have arrived. Returns whether the run has blown up."""
        schedule, losses = self.schedule, [each.loss for each in signals if each.loss is not None]
        rate, self.step, self._controls = self.controls().rate, self.step + steps, None
        for loss in losses:
            self.not_finite += not math.isfinite(loss)
            self.not_finite_in_a_row = 0 if math.isfinite(loss) else self.not_finite_in_a_row + 1
        if self.step <= schedule.total_steps:
            self.losses += losses
        if self.band:
            for each in signals:
                if (
                    measured := self.band.update(each, schedule.planned_steps)
                ) and not self.finished:
                    self.measures.append([*measured, rate])
        if self.step >= schedule.total_steps:
            return False
        # A list, so that the alarm sees every signal.
        if self.alarm and any(list(map(self.alarm.rings, signals))):
            schedule.back_off(BACK_OFF)
            self._record("back-off", guards=["blow-up"])
            return True
        if band := self.band:
            if schedule.steps_per_epoch and band.loss_scale:
                drop = self.controls().rate * band.drop / band.loss_scale
                self.memorising.share += steps * drop / schedule.steps_per_epoch
            self._keep_in_band(band)
        return False

    def _keep_in_band(self, band: Band) -> None:
        """Lower the level at once if the latest steps show that the next would be too long."""
        schedule, rate = self.schedule, self.controls().rate
        highest = band.highest_level(schedule.traits, self.momentum)
        excess = rate / schedule.shape(self.step) / highest
        if excess > SLACK and self.step < schedule.end:
            schedule.limit(most := schedule.level_at(self.step) / excess)
            self._record("bound", guards=["long step"], most=most)

    def decide(self, reading: Reading, agree: Agree = alone) -> None:
        if not self.skips_window(reading, agree):
            self.act(self.choose(self.observe(reading)), agree)

    def choose(self, observation: np.ndarray) -> Any:
        assert self.actor
        assert self.memory
        actions, self.memory = self.actor.act(observation[None], self.memory)
        return actions.squeeze().tolist()

    def skips_window(self, reading: Reading, agree: Agree = alone) -> bool:
        """If the window had no gradient, or only calibrated SGD, leave it out of the schedule."""
        schedule, band = self.schedule, self.band
        if reading.sample is None or schedule.kind == "direct":
            return False
        switched_off = bool(self.losses) and not any(self.losses)
        idle = switched_off if schedule.decision > 1 else not reading.has_gradient
        if idle and not reading.sample[2].any():
            schedule.wait(self.step)
            if self.history[-1]["reason"] != "wait":
                self._record("wait")
        elif band and band.calibrating:
            band.read(reading, None)
            level = 0.0 if schedule.traits.adaptive else band.first_level(reading)
            schedule.rescale(factor := agree(level / schedule.level or 1 / CALIBRATION))
            schedule.wait(self.step)
            self.band, self.measures = Band(), []
            self.observer.motion.begin(reading.matrices[0])  # while its zeros are still zeros
            self._record("wait", rescaled=factor)
        else:
            return False
        self.history[-1]["until"], self._controls = self.step, None
        self.losses, self.alarm = [], self.alarm and BlowUpAlarm()
        return True

    def observe(self, reading: Reading) -> np.ndarray:
        """The features of the window that has ended, or the first ones if there has been none."""
        schedule, losses = self.schedule, self.losses
        if schedule.decision == 1 and any(losses):  # the first loss is the features' unit
            losses = list(itertools.dropwhile(lambda loss: loss == 0, losses))
        schedule.end, self._controls = max(schedule.end, self.step), None  # it may come late
        if self.band and reading.sample is not None:
            self.band.read(reading, self.observer.motion.start)
            if schedule.steps_per_epoch:
                self.memorising.update(self.losses, self.step, schedule.steps_per_epoch)
            reading.of_steps = self._step_features(self.band)
            reading.clipping = self.band.clipping
            reading.least_loss_scale = 0.0 if self.band.loss_floor_is_zero else self.band.loss_scale
        return self.observer.observe(schedule, losses, reading, self.validation)

    def _step_features(self, band: Band) -> dict[str, float]:
        measures, self.measures = self.measures, self.measures[-_CARRIED:]
        level, highest = (
            self.schedule.level,
            band.highest_level(self.schedule.traits, self.momentum),
        )
        repeats = self.schedule.planned_steps > (self.schedule.steps_per_epoch or math.inf)
        found = step_features(measures, level, band.loss_scale)
        found |= self.memorising.features() if repeats else {}
        return found | {"headroom": min(math.log(highest / level), 6) / 2 - 1}

    def act(self, action: Any, agree: Agree = alone, noise: float = 0.0) -> None:
        """Take a decision, within the bounds that the guards set."""
        schedule, validation, factor = self.schedule, self.validation, 1.0
        action, guards = schedule.numbers(action), list[str]()
        if self.band and self.alarm:
            self._watch_for_overfitting(self.band)
        if validation.worsening and (held := self._without_climb(action)) != action:
            action, guards = held, ["worsening validation"]
        if self.band:
            action[0], factor = self._within_band(self.band, action, guards)
        decays = schedule.traits.is_pilot and schedule.traits.decay_unit
        boost = self._excess_fit() if decays else 1.0
        *action, factor, share, boost = agree([*action, factor, self._decay_share(), boost])
        schedule.decay_share, schedule.decay_boost = share, boost
        guards += ["memorising"] * (boost > 1)
        schedule.rescale(factor)
        schedule.act(action, noise)
        self._record(
            "decision",
            action=action if self.band else (int if schedule.discrete else float)(action[0]),
            guards=guards or None,
            rescaled=None if factor == 1 else factor,
            ceiling=validation.ceiling if validation.brakes else None,
            decay_share=schedule.traits.decay_unit and schedule.decay_share,
            decay_boost=boost if boost > 1 else None,
        )
        self.losses = []

    def _watch_for_overfitting(self, band: Band) -> None:
        schedule = self.schedule
        # In a long run the level has been found after as many decisions as in a short one.
        stage = max(schedule.progress, schedule.share_at(schedule.decision))
        if self.validation.update(self.losses, schedule.level, stage > WARMUP_SHARE):
            self.memorising.share, self.phase_start = 0.0, self.step
            if band.loss > self.memorising.held_out:  # a smaller rise may be the decay's work
                self.memorising = Memorising()

    def _without_climb(self, action: list[float]) -> list[float]:
        schedule, (first, *rest) = self.schedule, action
        if schedule.kind == "direct":
            return [(first or 2.0) if schedule.discrete else min(first, 1.0)]
        offset = schedule.offsets.get("level_offset", 0.0) / CONTROLS["level_offset"].span
        return [min(first, 0.0), *(min(value, offset) for value in rest[:1]), *rest[1:]]

    def _within_band(
        self, band: Band, action: list[float], guards: list[str]
    ) -> tuple[float, float]:
        """Clamp the level that an action asks for between the guards' floor and ceilings.

        Returns the action's exponent in [-1, 1], and a factor for any part outside that range.
        """
        schedule, exponent = self.schedule, min(1.0, max(-1.0, action[0]))
        if band.calibrating:
            return exponent, CALIBRATION
        factor, offsets = schedule.asked_by(action)
        level = wanted = schedule.level * factor
        offset, cause = math.exp(offsets["level_offset"]), None
        has_climbed = schedule.share_at(schedule.decision) >= QUICK_PROGRESS
        if has_climbed and not self.validation.worsening:
            now = schedule.level * math.exp(schedule.offsets.get("level_offset", 0.0))
            floor = band.lowest_level(now, *self._phase()) * (1 - self._overfitting())
            if (floor := min(floor, schedule.max_lr) / offset) > level:
                level, cause = floor, "short step"
        update_ratio = self.observer.weights.update_ratio(schedule.level)
        for name, ceiling in (
            ("long step", band.highest_level(schedule.traits, self.momentum) / offset),
            ("step bound", band.bounded_level(schedule.level, update_ratio)),
            ("overfitting", self.validation.ceiling),
            ("memorising", self._braked_level()),
        ):
            if ceiling < level and not math.isclose(ceiling, level):
                level, cause = ceiling, name
        guards += [cause] if cause else []
        if level > max(wanted, schedule.bounds[1]):  # `rescale` raises that bound too
            return exponent, level / wanted
        exponent += math.log(level / wanted, schedule.action_range)
        reached = min(1.0, max(-1.0, exponent))
        return reached, schedule.action_range ** (exponent - reached)

    def _phase(self) -> tuple[int, float]:
        """The present phase's length, and the share of the level that the decay has left for it.

        A new loss is a new run, of the steps that are left. The length is less where the run may
        be stopped at any time.
        """
        schedule, left = self.schedule, self.schedule.total_steps - self.schedule.end
        if schedule.open_ended or schedule.starts_quickly:
            left = min(left, max(100, schedule.end))
        steps = min(schedule.planned_steps, self.step + left)
        shape = schedule.shape(max(self.phase_start, schedule.turn))
        share = max(_LEAST_SHARE, 1 - self.phase_start / steps, shape)
        return steps - self.phase_start, min(1.0, share)

    def _overfitting(self) -> float:
        """From 0 to 1: how strong the evidence of it is.

        A run from scratch on one batch may well be meant to fit it exactly, unless it classifies.
        """
        steps, traits = self.schedule.steps_per_epoch, self.schedule.traits
        if self.validation.brakes or self._excess_fit() > 1:
            return 1.0
        if not steps or self.step < steps:
            return 0.0
        generalises = traits.pretrained or traits.adapts or traits.classifies
        return min(1.0, self.memorising.share) * (1.0 if generalises else 1 - 1 / max(1, steps))

    def _excess_fit(self) -> float:
        """By how much the training loss is too low for what new data would give; at least 1.

        `Pilot` answers it with more weight decay, and `PilotLR` with a lower level.
        """
        band, steps = self.band, self.schedule.steps_per_epoch
        if not (steps and self.alarm and band and band.loss_floor_is_zero and band.loss > 0):
            return 1.0
        excess = self.memorising.excess(band.loss, band.highest_loss)
        if self.schedule.traits.classifies:
            return max(excess, overconfidence(band.loss, band.highest_loss, steps))
        return excess

    def _braked_level(self) -> float:
        """Unlike a decay, brakes add up over the decisions. So each needs fresh evidence."""
        brakes = self.memorising.is_clear and not self.schedule.traits.is_pilot
        excess = min(self._excess_fit(), _MOST_BRAKE) if brakes else 1.0
        return self.schedule.level / excess if excess > 1 else math.inf

    def _decay_share(self) -> float:
        """AdamW's decay moves no weight by more than half of a typical step, as Pilot's does."""
        decay, largest = self.schedule.full_weight_decay, self.band and self.band.largest_weight
        if self.schedule.traits.is_pilot or not (decay and largest):
            return self._overfitting()
        step = self.observer.weights.step_per_rate or 0.0
        return min(self._overfitting(), 0.5 * step / largest / decay)

    def set_traits(self, traits: OptimizerTraits) -> None:
        """The optimizer or its first weights have turned out to be other than they seemed."""
        self.schedule.traits, self._controls = as_steered(traits, self.schedule.kind), None

    def replan(self, total_steps: int | None, decay: bool = False) -> None:
        self.schedule.replan(self.step, total_steps, decay)
        self._record("decay" if decay else "plan")
        self.history[-1]["total_steps"] = total_steps

    def cap(self, max_lr: float) -> None:
        self.schedule.max_lr = max_lr
        self._record("max_lr", max_lr=max_lr)

    def _record(self, reason: str, **details: Any) -> None:
        """Of a change to the schedule. Details that are None are left out."""
        self._controls = None
        finite, now = [loss for loss in self.losses if math.isfinite(loss)], self.controls()
        entry = {"step": self.step, "reason": reason, "action": None, "level": self.schedule.level}
        entry |= {"lr": now.rate, "loss": sum(finite) / len(finite) if finite else None}
        if now.factors != EVEN:
            details["factors"] = dict(zip(ROLES, now.factors, strict=True))
        details |= {"momentum": now.momentum, "weight_decay": now.weight_decay}
        self.history.append(entry | {key: v for key, v in details.items() if v is not None})

    def replay(self) -> list[Controls]:
        """The controls of every step so far, worked out again from the history."""
        schedule, entries, taken = self.schedule.restarted(), self.history[::-1], []
        schedule.total_steps, schedule.open_ended, schedule.max_lr = self.first_plan
        waits_until = -1
        for step in range(min(self.step, self.schedule.total_steps)):
            if step <= waits_until:
                schedule.wait(step)
            while entries and entries[-1]["step"] == step:
                entry = entries.pop()
                schedule.rescale(entry.get("rescaled", 1.0))
                match entry["reason"]:
                    case "decision":
                        schedule.end, schedule.decay_share = step, entry.get("decay_share", 1.0)
                        schedule.decay_boost = entry.get("decay_boost", 1.0)
                        schedule.act(entry["action"])
                    case "back-off":
                        schedule.back_off(entry.get("cut", BACK_OFF))
                    case "bound":
                        schedule.limit(entry["most"])
                    case "wait":
                        waits_until = entry["until"]
                        schedule.wait(step)
                    case "max_lr":
                        schedule.max_lr = entry["max_lr"]
                    case reason:
                        schedule.replan(step, entry["total_steps"], reason == "decay")
            taken.append(schedule.controls(step))
        return taken
