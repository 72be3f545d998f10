"""A trained controller as an ordinary PyTorch scheduler."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrpilot import checkpoint as checkpoints
from lrpilot.control.controls import Controls
from lrpilot.control.driver import BACK_OFF, EpisodeDriver, replay
from lrpilot.control.formulations import ENV_IDS, make_rule
from lrpilot.control.groups import GroupWriter, is_adaptive, own_momentum, role_of
from lrpilot.control.loss_watch import LossQueue
from lrpilot.control.rules import Reading
from lrpilot.control.sensor import Sensor
from lrpilot.control.stored import driver_from_state, driver_state
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, POSITIVE

__all__ = ["BACK_OFF", "STATE_FORMAT", "PilotLR", "check_state", "controls_of", "rates_of"]
STATE_FORMAT = 3
_IDLE_CALLS = 100


class PilotLR(LRScheduler):
    """Sets the rate by watching the run. Call `step(loss)` after every `optimizer.step()`.

    Args:
        optimizer: its own rates only set the ratios between its groups. Groups from
            `param_groups` let a controller with all controls set each role's rate and the momentum.
        total_steps: optimizer steps in the whole run.
        checkpoint: a controller of your own, in place of the shipped one.
        max_lr: no group's rate ever exceeds this.
        validate: for controllers that observe validation data. Returns the validation loss and the
            logits, for the same examples in the same order every time.
        back_off: quarter the rate at once when the loss blows up.
        process_group: the ranks that must agree. None is all of them; False is this one alone.
        momentum: False keeps the optimizer's own.

    `history` lists every decision and back-off.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        *,
        checkpoint: str | os.PathLike | None = None,
        max_lr: float | None = None,
        validate: Callable[[], tuple[Tensor | float, Tensor]] | None = None,
        back_off: bool = True,
        process_group: Any = None,
        momentum: bool = True,
    ) -> None:
        if isinstance(total_steps, float) and total_steps % 1 == 0:
            total_steps = int(total_steps)
        for name, value, check in (
            ("total_steps", total_steps, COUNT),
            ("max_lr", max_lr, POSITIVE),
        ):
            if (value is not None or check is COUNT) and not check[0](value):
                raise UserError(f"{name} is {value!r}; it must be {check[1]}.")
        path = checkpoints.SHIPPED if checkpoint is None else checkpoint
        state = checkpoints.load(path)
        settings = state["settings"]
        if settings["env"] not in ENV_IDS:
            raise UserError(f"{path} was trained on {settings['env']}; use one of {ENV_IDS}.")
        rule = make_rule(
            settings["env"],
            int(total_steps),
            settings["max_steps"],
            settings["action_range"],
            settings["initial_lr"],
            is_adaptive(optimizer),
            settings["controls"],
            own_momentum(optimizer) if momentum else None,
            has_roles=any(map(role_of, optimizer.param_groups)),
        )
        rule.max_lr = math.inf if max_lr is None else float(max_lr)
        if rule.observes_validation and validate is None:
            raise UserError(
                f"{path} observes validation data. Pass validate=, a function that returns the "
                "validation loss and logits."
            )
        self.optimizer, self._driver = optimizer, EpisodeDriver(rule, back_off)
        self._actor = checkpoints.actor_of(state)
        self._memory = self._actor.initial_state(1)
        self._validate, self._group = validate, process_group
        self._sensor = Sensor(optimizer, len(optimizer.param_groups))
        self._writer, self._queue = GroupWriter(optimizer), LossQueue()
        self._observed: list[Tensor] = []
        self._warned: set[str] = set()
        self._idle_calls = 0
        self._decide()
        self._write_controls()

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._driver.history

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return self._driver.step

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return self._writer.base_lrs

    def observe(self, loss: Tensor | float) -> None:
        """Hand over a loss where `step` is called for you. Those of one step are averaged."""
        loss = torch.as_tensor(loss).detach()
        self._observed.append(
            (loss if loss.dim() == 0 else loss.mean()).to(torch.float32, copy=True)
        )

    def step(self, loss: Tensor | float | None = None) -> None:  # type: ignore[override]
        """Does nothing unless the optimizer has taken a step since the last call."""
        steps = self._sensor.take_steps()
        self._idle_calls = 0 if steps else self._idle_calls + 1
        if steps and loss is not None:
            self.observe(loss)
        if steps and self._observed:
            losses = self._observed
            self._queue.push(self._across_ranks(sum(losses[1:], losses[0]) / len(losses)))
            self._observed = []
        if steps > 1:
            self._warn("PilotLR.step() should follow every optimizer step, not every epoch.")
        if self._idle_calls == _IDLE_CALLS and not self.last_epoch:
            self._warn("PilotLR has seen no optimizer.step(), so the rate is not moving.")
        for _ in range(steps):
            self._advance()
        self._write_controls()

    def _advance(self) -> None:
        driver, rule = self._driver, self._driver.rule
        if driver.step >= rule.total_steps:
            self._warn(f"PilotLR is past total_steps={rule.total_steps}; the last rate holds.")
        deciding = driver.decides_after_next_step
        driver.advance(self._queue.pop(everything=deciding))
        if deciding:
            self._decide()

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
        if rule.decision and not driver.losses and not any(e["loss"] for e in self.history):
            self._warn(
                "PilotLR has not been given the loss, and chooses worse without it. Call "
                "scheduler.step(loss), or scheduler.observe(loss) where a framework calls step()."
            )
        action = self._choose(driver.observe(reading))
        if self._distributed and (rule.decision or rule.observes_validation):
            # Sharded weights or other hardware could tip a choice, so one rank's counts for all.
            choice = torch.tensor(action, dtype=torch.float64, device=self._collective_device)
            dist.broadcast(choice, group=self._group, group_src=0)
            action = choice.tolist()
        driver.act(action)

    def _choose(self, observation: np.ndarray) -> float | list[float]:
        actions, self._memory = self._actor.act(observation[None], self._memory)
        return actions.squeeze().tolist()

    @property
    def _distributed(self) -> bool:
        return self._group is not False and dist.is_available() and dist.is_initialized()

    @property
    def _collective_device(self) -> torch.device:
        if dist.get_backend(self._group) == "gloo":
            return torch.device("cpu")
        return self.optimizer.param_groups[0]["params"][0].device

    def _across_ranks(self, loss: Tensor) -> Tensor:
        if self._distributed:
            loss = loss.to(self._collective_device) / dist.get_world_size(self._group)
            dist.all_reduce(loss, group=self._group)
        return loss

    def get_lr(self) -> list[Any]:
        return self._writer.rates(self._driver.controls(), self._driver.rule.max_lr)

    def _write_controls(self) -> None:
        driver = self._driver
        self._last_lr = list(self._writer.write(driver.controls(), driver.rule.max_lr))
        self._sensor.arm(driver.decides_after_next_step and not driver.rule.observes_validation)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """It holds the controller too, so a run resumes unchanged after an upgrade."""
        return {
            "format": STATE_FORMAT,
            **driver_state(self._driver),
            "base_lrs": list(self.base_lrs),
            "unit": self._writer.unit,
            "sampled_groups": self._sensor.groups,
            "unannounced_steps": self._sensor.steps,
            "actor": self._actor.spec.stored(),
            "weights": dict(self._actor.state_dict()),
            "memory": torch.stack(self._memory),
            "queued_losses": self._queue.peek(),
            "warned": sorted(self._warned),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also writes the optimizer's rates, so the order of loading does not matter."""
        state = check_state(state_dict)
        self._driver = driver_from_state(state)
        self._writer.base_lrs, self._writer.unit = list(state["base_lrs"]), state["unit"]
        self._actor = checkpoints.build_actor(state["actor"], state["weights"])
        self._memory = (state["memory"][0].cpu(), state["memory"][1].cpu())
        self._sensor = Sensor(self.optimizer, state["sampled_groups"])
        self._sensor.steps = state["unannounced_steps"]
        self._queue, self._observed = LossQueue(), []
        for loss in state["queued_losses"]:
            self._queue.push(torch.tensor(loss))
        self._warned = set(state["warned"])
        self._write_controls()


def check_state(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict) or "rule" not in state or "format" not in state:
        raise UserError("This is not the state of a PilotLR. Save `scheduler.state_dict()`.")
    if state["format"] > STATE_FORMAT:
        raise UserError(
            f"The scheduler's state has the newer format {state['format']}. Upgrade lrpilot."
        )
    return state


def controls_of(state: dict[str, Any]) -> list[Controls]:
    """Those of every step that a saved PilotLR has taken."""
    return replay(driver_from_state(check_state(state)))


def rates_of(state: dict[str, Any]) -> list[float]:
    """The rate of every such step, for the fastest group and before any role's factor."""
    return [controls.rate for controls in controls_of(state)]
