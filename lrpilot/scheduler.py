"""A trained controller as an ordinary PyTorch scheduler, on somebody else's optimizer."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrpilot.control.features import Reading
from lrpilot.control.schedule import Controls
from lrpilot.errors import UserError
from lrpilot.steering import Steering
from lrpilot.watch import history, misuse
from lrpilot.watch.describe import check_decay_is_decoupled, describe, with_first_weights
from lrpilot.watch.nesting import algorithm_of
from lrpilot.watch.sensor import Sensor


class Uncounted:
    """Accelerate adds to `_step_count`, and steps only while it is `<= total_steps`, even None."""

    def __add__(self, _: int) -> "Uncounted":
        return self

    def __le__(self, _: int | None) -> bool:
        return True


class PilotLR(Steering, LRScheduler):
    """Sets the rate by watching the run. Call `step(loss)` after every `optimizer.step()`.

    Args:
        optimizer: its own rates only set the ratios between its groups. Groups from
            `param_groups` let a controller with all controls set each role's rate and the momentum.
        total_steps: optimizer steps in the whole run. With None the rate holds up until `decay`.
        steps_per_epoch: optimizer steps in one pass over the data, so that the controller knows how
            often the data is repeated.
        checkpoint: a controller of your own, in place of the shipped one.
        max_lr: no group's rate ever exceeds this.
        validate: for controllers that observe validation data. Returns the validation loss and the
            logits, for the same examples in the same order every time.
        back_off: cut the rate at once when the loss blows up, and lower it when the run overfits.
        process_group: the ranks that must agree. None is those that share the weights, and False
            this one alone.
        momentum: False keeps the optimizer's own.
        weight_decay: True lets it set AdamW's weight decay too, unless the weights are pretrained.
        verbose: at the first step, say on stderr what it takes over.

    `history` lists every decision, back-off and change of plan.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int | None,
        *,
        steps_per_epoch: float | None = None,
        checkpoint: str | os.PathLike | None = None,
        max_lr: float | None = None,
        validate: Callable[[], tuple[Tensor | float, Tensor]] | None = None,
        back_off: bool = True,
        process_group: Any = None,
        momentum: bool = True,
        weight_decay: bool = False,
        verbose: bool = True,
    ) -> None:
        step = misuse.checked_traits(optimizer)
        if weight_decay:
            check_decay_is_decoupled(optimizer)
        self.optimizer, traits = optimizer, describe(optimizer, step, momentum, weight_decay)
        plan = (total_steps, steps_per_epoch, checkpoint, max_lr, back_off, process_group)
        self._start_steering(optimizer, traits, *plan)
        self._is_direct, self._validate = self._controller.schedule.kind == "direct", validate
        if self._is_direct and validate is None:
            raise UserError(
                f"{checkpoint} observes validation data. Pass validate= to PilotLR, a function "
                "that returns the validation loss and logits."
            )
        self._sensor = Sensor(optimizer, step.is_sgd)
        self._writer, self._check = self._sensor.writer, misuse.LoopCheck()
        self._introduces = verbose
        self._step_count: Any = Uncounted()
        self._first_decision()
        self._hook()

    def _hook(self) -> None:
        me = weakref.ref(self)  # a discarded scheduler must not live on in its optimizer

        @torch.compiler.disable
        def before_step(*_: Any) -> None:
            if (scheduler := me()) is not None and not scheduler._steps_taken():
                scheduler._look_again()

        weakref.finalize(self, self._sensor.optimizer.register_step_pre_hook(before_step).remove)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook()

    def _look_again(self) -> None:
        """The first weights may have changed since the set-up: by a file, or by DDP's rank 0."""
        controller, sensor = self._controller, self._sensor
        if sensor.is_at_rest() or len(sensor.optimizer.param_groups) < self._writer.built:
            return
        old = controller.schedule.traits
        controller.set_traits(with_first_weights(old, self.optimizer))
        if controller.schedule.traits.gain_boost != old.gain_boost:
            self._writer.write(controller.controls(), controller.schedule.max_lr)

    @torch.compiler.disable
    def step(self, loss: Tensor | float | None = None, epoch: None = None) -> None:  # type: ignore[override]
        """Does nothing unless the optimizer has taken a step since the last call."""
        if epoch is not None:
            raise UserError(misuse.EPOCH)
        controller, sensor = self._controller, self._sensor
        steps = sensor.take_steps()
        if sensor.fixes_momentum and controller.schedule.traits.momentum:
            controller.set_traits(controller.schedule.traits._replace(momentum=None))
        if self._check.idles(steps) and not controller.step:
            self._warn(misuse.NO_STEPS)
        if steps:
            self._check_loop(steps, loss)
            if loss is not None:
                self.observe(loss)
            self._update(*sensor.signals(), sensor.clipping_meter.accumulation, steps)
            if controller.decision_due and (self._is_direct or sensor.has_sample):
                self._decide(self._validation_reading() if self._is_direct else sensor.reading())
        self._write_controls()

    def _check_loop(self, steps: int, loss: Tensor | float | None) -> None:
        self._check.gap(steps, self._controller.schedule.total_steps, self.finished)
        if self._writer.overwritten():
            raise UserError(misuse.OTHER_WRITER)
        if loss is not None:
            self._check.loss(loss)
        if steps > 1:
            self._warn(misuse.MISSED_STEPS)
        if self._introduces:
            self._introduces = False
            self._say(self._introduction())

    def _first_decision(self) -> None:
        if not self._is_direct:
            return super()._first_decision()
        self._controller.decide(self._validation_reading(), self._ranks.first_action)
        self._write_controls()

    def _validation_reading(self) -> Reading:
        assert self._validate is not None
        with torch.no_grad():
            loss, logits = self._validate()
        predictions = logits.detach().float().softmax(-1).cpu().numpy()
        weight = self._sensor.output_weight()
        return Reading(val_loss=float(loss), predictions=predictions, output_weight=weight)

    def _write_controls(self) -> None:
        controller, schedule = self._controller, self._controller.schedule
        self._last_lr: list[Any] = self._writer.write(controller.controls(), schedule.max_lr)
        self._note_fixed_settings()
        self._sensor.limits = controller.limits()
        due = max(1, schedule.end - controller.step) * (not schedule.in_last_window)
        self._sensor.arm(due, searching=schedule.decision == 1)

    def _named_rates(self, controls: Controls, max_lr: float) -> dict[str, float]:
        """Among the groups that were given at the start."""
        groups = self._writer.optimizer.param_groups[: self._writer.built]
        return history.fastest(groups, self._writer.rates(controls, max_lr))

    def _steps_taken(self) -> int:
        return self._controller.step + self._sensor.steps

    @property
    def last_epoch(self) -> int:
        return self._controller.step

    @last_epoch.setter
    def last_epoch(self, value: int) -> None:
        if value != self.last_epoch:
            raise UserError(misuse.SEQUENTIAL)

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return self._writer.base_lrs

    def get_lr(self) -> list[Any]:
        return self._writer.rates(self._controller.controls(), self._controller.schedule.max_lr)

    def __repr__(self) -> str:
        first, *rest = self._status()
        lines = [f"{type(algorithm_of(self.optimizer)).__name__}, {first}", *rest]
        return "PilotLR(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    def _introduction(self) -> str:
        traits, writer = self._controller.schedule.traits, self._writer
        rates = "a rate for each role" if traits.has_roles else "the rate"
        own = f"The given lr={writer.unit:g} is not used."
        if len(set(writer.base_lrs)) > 1:
            own = "The groups' own rates only set their ratios."
        rest = "It leaves the momentum alone."
        if traits.momentum is not None:
            setting = "betas[0]" if "betas" in self.optimizer.param_groups[0] else "momentum"
            rest = (
                f"It also steers the momentum, from {setting}={traits.momentum:g}; "
                "momentum=False keeps it."
            )
        rest += " It sets the weight decay too." * (traits.decay_unit is not None)
        name = type(algorithm_of(self.optimizer)).__name__
        what = f"{name} {history.length_of(self._controller)}: {rates}, the warm-up and the decay"
        return f"PilotLR takes over {what}. {own} {rest}"

    def _own_state(self) -> dict[str, Any]:
        return self._sensor.state() | self._writer.state()

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._writer.load(state)
        self._sensor.load(state)
        self._is_direct = self._controller.schedule.kind == "direct"

    def state_dict(self) -> dict[str, Any]:
        return self.steering_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A `total_steps` or `max_lr` other than the saved run's holds from here on."""
        if self.load_steering(state_dict):  # the optimizer's state holds the rates of the old plan
            self._writer.outlast_load(self._controller.controls(), self._controller.schedule.max_lr)
