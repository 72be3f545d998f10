"""A trained controller as an ordinary PyTorch scheduler."""

import math
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrpilot import checkpoint as checkpoints
from lrpilot.control.driver import BACK_OFF, VALIDATIONS, EpisodeDriver
from lrpilot.control.formulations import ENV_IDS, make_rule
from lrpilot.control.rules import Reading
from lrpilot.control.stored import (
    STATE_FORMAT,
    check_state,
    controls_of,
    driver_from_state,
    driver_state,
    packed,
    rates_of,
)
from lrpilot.control.timetable import OPEN_STEPS
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, POSITIVE
from lrpilot.watch import misuse
from lrpilot.watch.alerts import Alerts
from lrpilot.watch.groups import own_momentum, role_of
from lrpilot.watch.loss_queue import LossQueue
from lrpilot.watch.ranks import Ranks
from lrpilot.watch.sensor import Sensor
from lrpilot.watch.shards import local_part

__all__ = ["BACK_OFF", "STATE_FORMAT", "PilotLR", "check_state", "controls_of", "rates_of"]
_IDLE_CALLS = 100
_DECAY_SHARE = 0.25  # of the steps so far, which is a fifth of the whole run


def _mean(loss: Tensor | float) -> Tensor:
    """A copy in float32, whatever the default type."""
    value = local_part(loss.detach()) if isinstance(loss, Tensor) else loss
    return torch.as_tensor(value, dtype=torch.float32).mean()


class PilotLR(LRScheduler):
    """Sets the rate by watching the run. Call `step(loss)` after every `optimizer.step()`.

    Args:
        optimizer: its own rates only set the ratios between its groups. Groups from
            `param_groups` let a controller with all controls set each role's rate and the momentum.
        total_steps: optimizer steps in the whole run. With None the rate holds up until `decay`.
        checkpoint: a controller of your own, in place of the shipped one.
        max_lr: no group's rate ever exceeds this.
        validate: for controllers that observe validation data. Returns the validation loss and the
            logits, for the same examples in the same order every time.
        back_off: quarter the rate at once when the loss blows up, and lower it when the
            validation loss shows overfitting.
        process_group: the ranks that must agree. None is those that share the weights, and False
            this one alone.
        momentum: False keeps the optimizer's own.

    `history` lists every decision, back-off and change of plan.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int | None,
        *,
        checkpoint: str | os.PathLike | None = None,
        max_lr: float | None = None,
        validate: Callable[[], tuple[Tensor | float, Tensor]] | None = None,
        back_off: bool = True,
        process_group: Any = None,
        momentum: bool = True,
    ) -> None:
        self._asked_steps = misuse.checked_length(total_steps)
        if max_lr is not None and not POSITIVE[0](max_lr):
            raise UserError(f"max_lr is {max_lr!r}; it must be {POSITIVE[1]}.")
        self._max_lr, traits = max_lr, misuse.checked_traits(optimizer)
        path = checkpoints.SHIPPED if checkpoint is None else checkpoint
        state = checkpoints.load(path)
        settings = state["settings"]
        if settings["env"] not in ENV_IDS:
            raise UserError(f"{path} was trained on {settings['env']}; use one of {ENV_IDS}.")
        rule = make_rule(
            settings["env"],
            self._asked_steps or OPEN_STEPS,
            settings["max_steps"],
            settings["action_range"],
            settings["initial_lr"],
            traits.adaptive,
            settings["controls"],
            own_momentum(optimizer, traits) if momentum else None,
            has_roles=any(map(role_of, optimizer.param_groups)),
        )
        rule.max_lr = math.inf if max_lr is None else float(max_lr)
        rule.timetable.open_ended = total_steps is None
        if rule.observes_validation and validate is None:
            raise UserError(
                f"{path} observes validation data. Pass validate=, a function that returns the "
                "validation loss and logits."
            )
        self.optimizer, self._driver = optimizer, EpisodeDriver(rule, back_off)
        self._actor = checkpoints.actor_of(state)
        self._memory = self._actor.initial_state(1)
        self._validate, self._ranks = validate, Ranks(self, process_group)
        self._sensor = Sensor(optimizer)
        self._writer, self._queue = self._sensor.writer, LossQueue()
        self._check, self._alerts = misuse.LoopCheck(), Alerts()
        self._observed: list[Tensor] = []
        self._validations: list[float] = []
        self._warned: set[str] = set()
        self._idle_calls = self._step_count = 0  # Accelerate's wrapper adds to the second
        self._decide()
        self._write_controls()

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._driver.history

    @property
    def finished(self) -> bool:
        """Whether the run has reached its length, or the end of its `decay`."""
        return self._driver.finished

    @property
    def last_epoch(self) -> int:
        return self._driver.step

    @last_epoch.setter
    def last_epoch(self, value: int) -> None:
        if value != self.last_epoch:
            raise UserError(misuse.SEQUENTIAL)

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return self._writer.base_lrs

    @torch.compiler.disable
    def observe(self, loss: Tensor | float) -> None:
        """Hand over a loss where `step` is called for you. Those of one step are averaged."""
        value = _mean(loss)
        rising = all(group.get("maximize") for group in self.optimizer.param_groups)
        self._observed.append(-value if rising else value)

    def observe_validation(self, loss: Tensor | float) -> None:
        """While it worsens no decision raises the level, and overfitting lowers it."""
        value = float(_mean(loss))
        self._validations = [*self._validations, value][-VALIDATIONS:]

    def replan(self, total_steps: int | None) -> None:
        """Plan the rest of the run for a new length, which counts the steps so far."""
        total_steps = misuse.checked_length(total_steps)
        if total_steps is not None and total_steps <= self.last_epoch:
            raise UserError(
                f"total_steps is {total_steps}, but {self.last_epoch} steps have been taken. Give "
                "the length of the whole run."
            )
        self._driver.replan(total_steps)
        self._write_controls()

    def decay(self, steps: int | None = None) -> int:
        """Bring the rate down to zero from here. Returns how many steps are left to train.

        `steps` is a quarter of those so far unless given. An end that comes sooner stays.
        """
        if steps is not None and not COUNT[0](steps):
            raise UserError(f"steps is {steps!r}; it must be {COUNT[1]}.")
        rule, taken = self._driver.rule, self.last_epoch
        end = taken + int(steps or max(1, math.ceil(_DECAY_SHARE * taken)))
        if rule.timetable.open_ended or end < rule.total_steps:
            self._driver.replan(end, decay=True)
            self._write_controls()
        return max(0, rule.total_steps - taken)

    @torch.compiler.disable
    def step(self, loss: Tensor | float | None = None, epoch: None = None) -> None:  # type: ignore[override]
        """Does nothing unless the optimizer has taken a step since the last call."""
        if epoch is not None:
            raise UserError(misuse.EPOCH)
        steps = self._sensor.take_steps()
        if self._sensor.fixes_momentum and getattr(self._driver.rule, "own_momentum", None):
            self._driver.rule.own_momentum = None  # type: ignore[attr-defined]
        self._idle_calls = 0 if steps else self._idle_calls + 1
        if self._idle_calls == _IDLE_CALLS and not self.last_epoch:
            self._warn(misuse.NO_STEPS)
        if steps:
            self._check.gap(steps, self._driver.rule.total_steps, self.finished)
            self._check.rates(bool(self._writer.changed()))
            if loss is not None:
                self._check.loss(loss)
                self.observe(loss)
            self._advance(steps)
        self._write_controls()

    def _advance(self, steps: int) -> None:
        driver, rule, losses, self._observed = self._driver, self._driver.rule, self._observed, []
        mean = sum(losses[1:], losses[0]) / len(losses) if losses else None
        self._ranks.meet(self._asked_steps)
        if (loss := self._ranks.loss(mean)) is not None:
            self._queue.push(loss)
        if steps > 1:
            self._warn(misuse.MISSED_STEPS)
        if self.finished:
            self._warn(
                f"PilotLR is past total_steps={rule.total_steps}; the last rate holds. Call "
                "scheduler.replan(total_steps) to train on."
            )
        deciding = driver.step + steps >= rule.end and not rule.finished
        changed = driver.advance(self._queue.pop(everything=deciding), steps)
        if driver.decision_due and (rule.observes_validation or self._sensor.has_sample):
            self._decide()
            changed = True
        for message in self._alerts.messages(driver) if changed else ():
            self._warn(message)

    def _decide(self) -> None:
        driver, rule, reading = self._driver, self._driver.rule, Reading()
        if rule.observes_validation:
            assert self._validate is not None
            with torch.no_grad():
                val_loss, logits = self._validate()
            reading.val_loss, reading.output_weight = float(val_loss), self._sensor.output_weight()
            reading.predictions = logits.detach().float().softmax(-1).cpu().numpy()
        elif rule.decision:
            reading = self._sensor.reading()
        if rule.decision:
            has_gradient, validations = self._ranks.news(
                self._sensor.has_gradient, self._validations
            )
            self._validations = []
            for loss in validations:
                driver.observe_validation(loss)
            if driver.lacks_gradient(reading, has_gradient):
                return driver.wait()
            if not driver.losses and not any(entry["loss"] for entry in self.history):
                self._warn(misuse.NO_LOSS)
        action = self._choose(driver.observe(reading))
        self._alerts.after_reading(driver)
        if rule.decision:
            driver.act(action, self._ranks.action)
        elif rule.observes_validation:
            driver.act(action, self._ranks.first_action)
        else:
            driver.act(action)

    def _choose(self, observation: np.ndarray) -> float | list[float]:
        actions, self._memory = self._actor.act(observation[None], self._memory)
        return actions.squeeze().tolist()

    def get_lr(self) -> list[Any]:
        return self._writer.rates(self._driver.controls(), self._driver.rule.max_lr)

    def _write_controls(self) -> None:
        driver, rule = self._driver, self._driver.rule
        self._last_lr: list[Any] = self._writer.write(driver.controls(), rule.max_lr)
        samples = not (rule.finished or rule.observes_validation)
        self._sensor.arm(max(1, rule.end - driver.step) * samples, searching=rule.decision == 1)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """It holds the controller too, so a run resumes unchanged after an upgrade."""
        return packed(
            {
                **driver_state(self._driver),
                **self._sensor.state(),
                **self._writer.state(),
                "asked_steps": self._asked_steps,
                "actor": self._actor.spec.stored(),
                "weights": dict(self._actor.state_dict()),
                "memory": torch.stack(self._memory),
                "queued_losses": self._queue.peek(),
                "observed_losses": [float(loss) for loss in self._observed],
                "new_validations": list(self._validations),
                "still_decisions": self._alerts.still,
                "warned": sorted(self._warned),
            }
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A `total_steps` or `max_lr` other than the saved run's holds from here on."""
        state = check_state(state_dict)
        self._driver = driver = driver_from_state(state)
        self._writer.load(state)
        self._actor = checkpoints.build_actor(state["actor"], state["weights"])
        self._memory = (state["memory"][0].cpu(), state["memory"][1].cpu())
        self._sensor.load(state)
        self._queue = LossQueue()
        for loss in state["queued_losses"]:
            self._queue.push(torch.tensor(loss, dtype=torch.float64, device="cpu"))
        observed = state.get("observed_losses", [])
        self._observed = list(torch.tensor(observed, dtype=torch.float32, device="cpu"))
        self._validations = list(state.get("new_validations", []))
        self._alerts, self._warned = Alerts(state.get("still_decisions", 0)), set(state["warned"])
        entries, wanted = len(self.history), self._asked_steps
        if self._max_lr is not None and self._max_lr != driver.rule.max_lr:
            driver.cap(float(self._max_lr))
        # They differ after a call of `replan` or `decay`, and either one means "go on".
        saved = None if driver.rule.timetable.open_ended else driver.rule.total_steps
        if wanted not in (saved, state.get("asked_steps", saved)):
            if wanted is None or wanted > driver.step:
                driver.replan(wanted)
            else:
                self._warn(
                    f"PilotLR was built with total_steps={wanted}, but is resumed at step "
                    f"{driver.step}, so it keeps the saved {saved}. Give the whole run's length."
                )
        self._write_controls()
        if len(self.history) > entries:
            self._outlast_optimizer_load()

    def _outlast_optimizer_load(self) -> None:
        """The optimizer's state, if it is loaded second, holds the rates of the old plan."""
        me, step = weakref.ref(self), self.last_epoch

        def write_again(_: Optimizer) -> None:
            if (scheduler := me()) is not None and scheduler.last_epoch == step:
                scheduler._write_controls()

        handle = self._writer.optimizer.register_load_state_dict_post_hook(write_again)
        weakref.finalize(self, handle.remove)
