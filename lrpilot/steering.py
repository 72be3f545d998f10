"""What `Pilot` and `PilotLR` share: a controller, fed with what a training loop hands over."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrpilot import checkpoint as checkpoints
from lrpilot.control import stored
from lrpilot.control.controller import Controller, alone
from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.control.features import Reading
from lrpilot.control.formulations import ENV_IDS, make_schedule
from lrpilot.control.overfitting import MOST_BRAKES
from lrpilot.control.schedule import Controls, OptimizerTraits
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, POSITIVE
from lrpilot.optim.step import is_fixed
from lrpilot.watch import history, misuse
from lrpilot.watch.ranks import Ranks, is_first
from lrpilot.watch.signals import SignalQueue, mean_of, row_of
from lrpilot.watch.traits import momentum_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COOLDOWN_SHARE = 0.25  # of the steps so far, which is a fifth of the whole run
_MOST_MOMENTUM = 0.999
_BOUND_DECISIONS, _STILL_DECISIONS, _BACK_OFFS, _WAITED_STEPS = 3, 6, 3, 200


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Steering:
    """A subclass measures each step, calls `_update` and `_decide`, and writes the controls."""

    def _start_steering(
        self,
        optimizer: Optimizer,
        traits: OptimizerTraits,
        total_steps: int | None,
        steps_per_epoch: float | None,
        checkpoint: str | os.PathLike | None,
        max_lr: float | None,
        back_off: bool,
        process_group: Any,
    ) -> None:
        self._asked_steps = misuse.checked_length(total_steps)
        misuse.check("max_lr", max_lr, POSITIVE)
        misuse.check("steps_per_epoch", steps_per_epoch, POSITIVE)
        path = checkpoints.shipped_for("all", traits.is_pilot) if checkpoint is None else checkpoint
        state = checkpoints.load(path)
        self._settings, self._max_lr = state["settings"], max_lr
        if self._settings["env"] not in ENV_IDS:
            raise UserError(f"{path} was trained on {self._settings['env']}; use one of {ENV_IDS}.")
        schedule = make_schedule(self._settings, traits, self._asked_steps, steps_per_epoch, max_lr)
        self._controller = Controller(schedule, back_off, checkpoints.actor_of(state))
        self._source = "the shipped one" if checkpoint is None else str(path)
        self._ranks, self._signals = Ranks(self, optimizer, process_group), SignalQueue()
        self._validated: list[list[float]] = []  # each step and value, as it was given
        self._warned: set[str] = set()
        self._still = 0  # decisions in a row since which no sampled weight has moved

    def _write_controls(self) -> None:
        """Give the optimizer those of the next step."""
        raise NotImplementedError

    def _named_rates(self, controls: Controls, max_lr: float) -> dict[str, float]:
        raise NotImplementedError

    def _note_fixed_settings(self) -> None:
        """Tell the controller of a momentum or a weight decay that is the user's in every group."""
        groups, traits = self._ranks.optimizer.param_groups, self._controller.schedule.traits
        if not any(group.get("fixed") for group in groups):
            return
        if all(is_fixed(group, "momentum") for group in groups):
            own = min(momentum_of(groups[0]), _MOST_MOMENTUM)
            traits = traits._replace(momentum=None, first_momentum=own)
        if traits.decay_unit and self._fixed_weight_decay() is not None:
            traits = traits._replace(decay_unit=0.0)
        self._controller.set_traits(traits)

    def _fixed_weight_decay(self) -> float | None:
        groups = self._ranks.optimizer.param_groups
        groups = [group for group in groups if group.get("role") not in VECTOR_ROLES] or groups
        fixed = all(is_fixed(group, "weight_decay") for group in groups)
        return groups[0]["weight_decay"] if fixed else None

    def _first_decision(self) -> None:
        self._controller.decide(Reading())
        self._write_controls()

    def _update(
        self, measured: Tensor | None, clipped: Tensor | None, accumulation: int, steps: int = 1
    ) -> bool:
        """Hand the controller the last step. Returns whether the run has blown up."""
        controller, queue = self._controller, self._signals
        if controller.finished:
            self._warn(misuse.PAST_THE_END.format(controller.schedule.total_steps))
        # The guards take the drop at a rate of 1. Momentum makes a gradient act again later.
        if measured is not None:
            measured[0].div_(controller.controls().rate * (1 - controller.momentum))
        if clipped is not None and queue.divided:  # `loss / n` has 1/n of the accumulated gradient
            clipped[0].div_(accumulation)
        row = row_of(queue.take_mean(), measured, clipped)
        if _is_distributed():
            self._ranks.meet(self._asked_steps)
            row = self._ranks.total(row)
        queue.push(row)
        blew_up = controller.update(queue.pop(everything=controller.decides_after(steps)), steps)
        if blew_up and sum(e["reason"] == "back-off" for e in controller.history) == _BACK_OFFS:
            self._warn(misuse.BACKS_OFF)
        return blew_up

    def _decide(self, reading: Reading) -> None:
        controller, validations = self._controller, self._signals.take_validations()
        if _is_distributed():
            reading.has_gradient, validations = self._ranks.pool(reading.has_gradient, validations)
        for loss in validations:
            controller.validation.observe(loss)
        controller.decide(reading, self._ranks.action if _is_distributed() else alone)
        for message in self._alerts(decided=controller.history[-1]["reason"] == "decision"):
            self._warn(message)

    def _alerts(self, decided: bool) -> Iterator[str]:
        """Signs that the run is going wrong."""
        controller, schedule = self._controller, self._controller.schedule
        rescale = misuse.RESCALE * (not (schedule.traits.adaptive or schedule.calibration_steps))
        if schedule.waited > min(_WAITED_STEPS, schedule.total_steps / 2):
            yield misuse.WAITING
        if not decided:
            return
        if not controller.not_finite and all(entry["loss"] is None for entry in controller.history):
            yield misuse.NO_LOSS
        if (motion := controller.observer.motion).seen is not None:
            self._still = 0 if motion.previous_move[motion.seen].any() else self._still + 1
        if self._still >= _STILL_DECISIONS:
            yield misuse.STILL + rescale
        levels = [entry["level"] for entry in controller.history if entry["reason"] == "decision"]
        recent, (low, high) = levels[-_BOUND_DECISIONS:], schedule.bounds
        if len(recent) == _BOUND_DECISIONS and min(recent) > high / 2:
            yield misuse.UPPER_BOUND + rescale
        if len(recent) == _BOUND_DECISIONS and max(recent) < 2 * low:
            yield misuse.LOWER_BOUND + rescale
        if controller.validation.brakes == MOST_BRAKES:
            yield misuse.STOPPED

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    @staticmethod
    def _say(text: str) -> None:
        if is_first():
            print(text, file=sys.stderr)

    @torch.compiler.disable
    def observe(self, loss: Tensor | float) -> None:
        """Hand over a loss where `step` is called for you. Those of one step are averaged."""
        groups = self._ranks.optimizer.param_groups
        self._signals.observe(loss, negated=all(group.get("maximize") for group in groups))

    def observe_validation(self, loss: Tensor | float, maximize: bool = False) -> None:
        """While it worsens no decision raises the level, and overfitting lowers it.

        `maximize` is for a measure such as accuracy, where higher is better.
        """
        value = float(mean_of(loss))
        self._validated.append([self._steps_taken(), value])
        self._signals.observe_validation(-value if maximize else value)

    def _steps_taken(self) -> int:
        return self._controller.step

    @property
    def total_steps(self) -> int | None:
        """The length that is planned now, or None while it is unknown."""
        schedule = self._controller.schedule
        return None if schedule.open_ended else schedule.total_steps

    @property
    def finished(self) -> bool:
        """Whether the run has reached its length, or the end of its `decay`."""
        return self._controller.finished

    def start_over(self, total_steps: int | None, steps_per_epoch: float | None = None) -> None:
        """Before the first step, for a framework that learns these late: as if built with them.

        A `steps_per_epoch` that it was built with stays.
        """
        old = self._controller
        if old.step:
            raise UserError("The run has begun. To change its length, call replan(total_steps).")
        misuse.check("steps_per_epoch", steps_per_epoch, POSITIVE)
        self._asked_steps = misuse.checked_length(total_steps)
        plan = (self._asked_steps, old.schedule.steps_per_epoch or steps_per_epoch, self._max_lr)
        schedule = make_schedule(self._settings, old.schedule.traits, *plan)
        self._controller = Controller(schedule, old.alarm is not None, old.actor)
        self._first_decision()

    def replan(self, total_steps: int | None) -> None:
        """Plan the rest of the run for a new length, which counts the steps so far."""
        self._controller.replan(misuse.checked_length(total_steps, self._controller.step))
        self._write_controls()

    def decay(self, steps: int | None = None) -> int:
        """Bring the rate down to zero from here. Returns how many steps are left to train.

        `steps` is a quarter of those so far unless given. An end that comes sooner stays.
        """
        misuse.check("steps", steps, COUNT)
        schedule, taken = self._controller.schedule, self._controller.step
        end = taken + int(steps or max(1, math.ceil(_COOLDOWN_SHARE * taken)))
        if schedule.open_ended or end < schedule.total_steps:
            self._controller.replan(end, decay=True)
            self._write_controls()
        return max(0, schedule.total_steps - taken)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each event, for `pandas.DataFrame(history)`."""
        rows = history.rows(self._controller, self._named_rates, self._validated)
        own = self._fixed_weight_decay()  # in force wherever ours is 0
        return [
            r if own is None or r.get("weight_decay") else r | {"weight_decay": own} for r in rows
        ]

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        """Draw the rates by role, the momentum, the losses and the guards, and save to `path`."""
        from lrpilot.watch.history_plot import plot  # most runs need not load matplotlib

        return plot(self._controller, self._named_rates, self._validated, path)

    def _status(self) -> list[str]:
        groups = self._ranks.optimizer.param_groups
        return history.status(self._controller, self._named_rates, groups, self._source)

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_own_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def steering_state(self) -> dict[str, Any]:
        """It holds the actor too, so a run keeps its controller after an upgrade."""
        controller, actor = self._controller, self._controller.actor
        assert actor
        assert controller.memory
        run = {
            "controller": stored.controller_state(controller),
            "actor": actor.spec.stored(),
            "weights": dict(actor.state_dict()),
            "memory": torch.stack(controller.memory),
            "asked_steps": self._asked_steps,
            "validated": [list(pair) for pair in self._validated],
            "still_decisions": self._still,
            "warned": sorted(self._warned),
        }
        return stored.packed(run | self._signals.state() | self._own_state(), controller.step)

    def load_steering(self, state: dict[str, Any]) -> bool:
        """A `total_steps` or `max_lr` other than the saved run's holds from here on.

        Returns whether one does.
        """
        state = stored.check_state(state)
        own = {"first_momentum": self._controller.schedule.traits.first_momentum}  # since format 5
        self._controller = controller = stored.controller_from(state["controller"], **own)
        controller.actor = checkpoints.build_actor(state["actor"], state["weights"])
        controller.memory = (state["memory"][0].cpu(), state["memory"][1].cpu())
        self._signals.load(state)
        self._load_own_state(state)
        self._validated = [list(pair) for pair in state.get("validated", [])]
        self._still, self._warned = state.get("still_decisions", 0), set(state.get("warned", []))
        if controller.step:  # Accelerate and the Trainer load a new optimizer's own state into it
            self._source = "that of the saved run"
        entries, wanted, saved = len(controller.history), self._asked_steps, self.total_steps
        if self._max_lr is not None and self._max_lr != controller.schedule.max_lr:
            controller.cap(float(self._max_lr))
        # They differ after a call of `replan` or `decay`, and either one means "go on".
        if wanted not in (saved, state.get("asked_steps", saved)):
            if wanted is None or wanted > controller.step:
                controller.replan(wanted)
            else:
                self._warn(misuse.RESUMED_PAST_THE_END.format(wanted, controller.step, saved))
        self._write_controls()
        return len(controller.history) > entries
