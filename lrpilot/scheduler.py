"""A trained controller as an ordinary PyTorch scheduler."""

import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrpilot import checkpoint as checkpoints
from lrpilot.control.driver import EpisodeDriver
from lrpilot.control.formulations import ENV_IDS
from lrpilot.control.rules import Reading
from lrpilot.control.stored import check_state, driver_from_state, driver_state, packed
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, POSITIVE
from lrpilot.watch import history, misuse, summary
from lrpilot.watch.alerts import Alerts
from lrpilot.watch.losses import Losses, mean_of, row_of
from lrpilot.watch.planning import measure_again, planned, rule_maker
from lrpilot.watch.ranks import Ranks, is_first
from lrpilot.watch.sensor import Sensor
from lrpilot.watch.sizes import before_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DECAY_SHARE = 0.25  # of the steps so far, which is a fifth of the whole run


class _Uncounted:
    """Accelerate adds to `_step_count`, and steps only while it is `<= total_steps`, even None."""

    def __add__(self, _: int) -> "_Uncounted":
        return self

    def __le__(self, _: int | None) -> bool:
        return True


class PilotLR(LRScheduler):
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
        back_off: cut the rate at once when the loss blows up, and lower it when the
            validation loss shows overfitting.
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
        self._asked_steps = misuse.checked_length(total_steps)
        misuse.check("max_lr", max_lr, POSITIVE)
        misuse.check("steps_per_epoch", steps_per_epoch, POSITIVE)
        self._max_lr, traits = max_lr, misuse.checked_traits(optimizer)
        path = checkpoints.SHIPPED if checkpoint is None else checkpoint
        state = checkpoints.load(path)
        settings = state["settings"]
        if settings["env"] not in ENV_IDS:
            raise UserError(f"{path} was trained on {settings['env']}; use one of {ENV_IDS}.")
        self._make_rule = rule_maker(settings, optimizer, traits, momentum, weight_decay)
        self.optimizer = optimizer
        rule = planned(self._make_rule, self._asked_steps, steps_per_epoch, max_lr)
        if rule.observes_validation and validate is None:
            raise UserError(
                f"{path} observes validation data. Pass validate= to PilotLR, a function that "
                "returns the validation loss and logits. For Pilot, train another with "
                "--trainee-optimizer pilot."
            )
        self._driver = EpisodeDriver(rule, back_off)
        self._actor = checkpoints.actor_of(state)
        self._memory = self._actor.initial_state(1)
        self._validate, self._ranks = validate, Ranks(self, process_group)
        self._sensor = Sensor(optimizer, traits.is_sgd)
        self._validated: list[list[float]] = []  # each step and value, as it was given
        self._writer, self._losses = self._sensor.writer, Losses()
        self._check, self._alerts = misuse.LoopCheck(), Alerts()
        self._controller = "the shipped one" if checkpoint is None else str(path)
        self._introduces = verbose
        self._warned: set[str] = set()
        self._step_count: Any = _Uncounted()
        self._decide()
        self._write_controls()
        if weight_decay or getattr(rule, "gain_boost", 1) != 1:
            before_steps(self._sensor.optimizer, self._measure_again)

    def _measure_again(self) -> None:
        if not self.last_epoch and measure_again(rule := self._driver.rule, self.optimizer):
            self._writer.write(self._driver.controls(), rule.max_lr)

    def start_over(self, total_steps: int | None, steps_per_epoch: float | None = None) -> None:
        """Before the first step, for a framework that learns these late: as if built with them.

        A `steps_per_epoch` that it was built with stays.
        """
        if self.last_epoch:
            raise UserError("The run has begun. To change its length, call replan(total_steps).")
        misuse.check("steps_per_epoch", steps_per_epoch, POSITIVE)
        self._asked_steps, old = misuse.checked_length(total_steps), self._driver.rule
        known = getattr(old, "steps_per_epoch", None)
        rule = planned(self._make_rule, self._asked_steps, known or steps_per_epoch, self._max_lr)
        self._driver = EpisodeDriver(rule, back_off=self._driver.alarm is not None)
        self._memory = self._actor.initial_state(1)
        self._decide()
        self._write_controls()

    def __repr__(self) -> str:
        name = summary.name_of(self._writer.optimizer)
        return f"PilotLR(\n  {name}, {self._status()})"

    def _status(self) -> str:
        return summary.status(self._driver, self._writer, self._controller)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each event, for `pandas.DataFrame(scheduler.history)`."""
        return history.rows(self._driver, self._writer, self._validated)

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        """Draw the rates by role, the momentum, the losses and the guards, and save to `path`."""
        from lrpilot.watch.history_plot import plot  # most runs need not load matplotlib

        return plot(self._driver, self._writer, self._validated, path)

    @property
    def total_steps(self) -> int | None:
        """The length that is planned now, or None while it is unknown."""
        return None if self._driver.rule.timetable.open_ended else self._driver.rule.total_steps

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
        rising = all(group.get("maximize") for group in self.optimizer.param_groups)
        self._losses.observe(loss, negated=rising)

    def observe_validation(self, loss: Tensor | float, maximize: bool = False) -> None:
        """While it worsens no decision raises the level, and overfitting lowers it.

        `maximize` is for a measure such as accuracy, where higher is better.
        """
        value = float(mean_of(loss))
        self._validated.append([self.last_epoch + self._sensor.steps, value])
        self._losses.observe_validation(-value if maximize else value)

    def replan(self, total_steps: int | None) -> None:
        """Plan the rest of the run for a new length, which counts the steps so far."""
        self._driver.replan(misuse.checked_length(total_steps, self.last_epoch))
        self._write_controls()

    def decay(self, steps: int | None = None) -> int:
        """Bring the rate down to zero from here. Returns how many steps are left to train.

        `steps` is a quarter of those so far unless given. An end that comes sooner stays.
        """
        misuse.check("steps", steps, COUNT)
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
        if self._check.idles(steps) and not self.last_epoch:
            self._warn(misuse.NO_STEPS)
        if steps:
            self._check.gap(steps, self._driver.rule.total_steps, self.finished)
            if self._writer.overwritten():
                raise UserError(misuse.OTHER_WRITER)
            if loss is not None:
                self._check.loss(loss)
                self.observe(loss)
            if self._introduces and is_first():
                print(self._introduction(), file=sys.stderr)
            self._introduces = False
            self._advance(steps)
        self._write_controls()

    def _introduction(self) -> str:
        return summary.takeover(self._driver, self._writer)

    def _advance(self, steps: int) -> None:
        driver, rule = self._driver, self._driver.rule
        self._ranks.meet(self._asked_steps)
        self._losses.push(self._ranks.total(self._row()))
        if steps > 1:
            self._warn(misuse.MISSED_STEPS)
        if self.finished:
            self._warn(misuse.PAST_THE_END.format(rule.total_steps))
        deciding = driver.step + steps >= rule.end and not rule.finished
        changed = driver.advance(self._losses.pop(everything=deciding), steps)
        if driver.decision_due and (rule.observes_validation or self._sensor.has_sample):
            self._decide()
            changed = True
        for message in self._alerts.messages(driver) if changed else ():
            self._warn(message)

    def _row(self) -> Tensor:
        """The last step's loss and measures."""
        step, clipped = self._sensor.measures()
        if step is not None:
            step[0] /= self._driver.controls().rate * (1 - self._driver.momentum)
        if clipped is not None and self._losses.divided:
            clipped[0] /= self._sensor.clipping_meter.accumulation
        return row_of(self._losses.take_mean(), step, clipped)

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
                self._sensor.has_gradient, self._losses.take_validations()
            )
            for loss in validations:
                driver.observe_validation(loss)
            if driver.waits(reading, has_gradient, self._ranks.action):
                return
            if not driver.losses and not any(entry["loss"] for entry in driver.history):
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
        controls, sensor = driver.controls(), self._sensor
        self._last_lr: list[Any] = self._writer.write(controls, rule.max_lr)
        sensor.limits = driver.limits()
        if sensor.own:
            sensor.own.most_drop = sensor.limits.drop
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
                **self._losses.state(),
                "asked_steps": self._asked_steps,
                "validated": [list(pair) for pair in self._validated],
                "actor": self._actor.spec.stored(),
                "weights": dict(self._actor.state_dict()),
                "memory": torch.stack(self._memory),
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
        self._losses.load(state)
        if driver.step:  # Accelerate and the Trainer load a new optimizer's state into it
            self._controller = "that of the saved run"
        self._validated = [list(pair) for pair in state.get("validated", [])]
        self._alerts, self._warned = Alerts(state.get("still_decisions", 0)), set(state.get("warned", []))
        entries, wanted = len(driver.history), self._asked_steps
        if self._max_lr is not None and self._max_lr != driver.rule.max_lr:
            driver.cap(float(self._max_lr))
        # They differ after a call of `replan` or `decay`, and either one means "go on".
        saved = self.total_steps
        if wanted not in (saved, state.get("asked_steps", saved)):
            if wanted is None or wanted > driver.step:
                driver.replan(wanted)
            else:
                self._warn(misuse.RESUMED_PAST_THE_END.format(wanted, driver.step, saved))
        self._write_controls()
        if len(driver.history) > entries:  # the optimizer's state holds the rates of the old plan
            self._writer.outlast_load(driver.controls(), driver.rule.max_lr)
