"""A trained controller as an ordinary PyTorch scheduler."""

import dataclasses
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
from lrpilot.control.loss_watch import BlowUpAlarm, LossQueue
from lrpilot.control.rules import DirectRule, LevelRule, Reading, make_rule, rule_from_state
from lrpilot.control.sensor import Sensor, innermost
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, POSITIVE

STATE_FORMAT = 2
BACK_OFF = 4.0
_IDLE_CALLS = 100


class PilotLR(LRScheduler):
    """Sets the rate by watching the run. Call `step(loss)` after every `optimizer.step()`.

    Args:
        optimizer: its own rates only set the ratios between its groups.
        total_steps: optimizer steps in the whole run.
        checkpoint: a controller of your own, in place of the shipped one.
        max_lr: no group's rate ever exceeds this.
        validate: for controllers that observe validation data. Returns the validation loss and the
            logits, for the same examples in the same order every time.
        back_off: quarter the rate at once when the loss blows up.
        process_group: the ranks that must agree. None is all of them; False is this one alone.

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
        self._rule = make_rule(
            settings["env"],
            int(total_steps),
            settings["max_steps"],
            settings["action_range"],
            settings["initial_lr"],
            adaptive=not isinstance(innermost(optimizer), torch.optim.SGD),
        )
        self._rule.max_lr = math.inf if max_lr is None else float(max_lr)
        if isinstance(self._rule, DirectRule) and validate is None:
            raise UserError(
                f"{path} observes validation data. Pass validate=, a function that returns the "
                "validation loss and logits."
            )
        self.optimizer, self.last_epoch = optimizer, 0
        self.history: list[dict[str, Any]] = []
        self._actor = checkpoints.actor_of(state)
        self._memory = self._actor.initial_state(1)
        self._validate, self._group = validate, process_group
        self._sensor = Sensor(optimizer, len(optimizer.param_groups))
        self._queue, self._alarm = LossQueue(), BlowUpAlarm() if back_off else None
        self._observed: list[Tensor] = []
        self._losses: list[float] = []
        self._warned: set[str] = set()
        self._idle_calls = 0
        self.base_lrs: list[Any] = []
        self._unit = max(map(_own_rate, optimizer.param_groups))
        self._decide()
        self._write_rates()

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
        self._write_rates()

    def _advance(self) -> None:
        self.last_epoch += 1
        rule = self._rule
        if self.last_epoch > rule.total_steps:
            self._warn(f"PilotLR is past total_steps={rule.total_steps}; the last rate holds.")
        deciding = self.last_epoch == rule.end and not rule.finished
        losses = self._queue.pop(everything=deciding)
        if self.last_epoch >= rule.total_steps:
            return
        self._losses += losses
        if self._alarm is not None and any(list(map(self._alarm.rings, losses))):
            rule.back_off(BACK_OFF)
            self._record("back-off", None)
        if deciding:
            self._decide()

    def _decide(self) -> None:
        rule, reading = self._rule, Reading(self._losses)
        if isinstance(rule, DirectRule):
            assert self._validate is not None
            with torch.no_grad():
                val_loss, logits = self._validate()
            reading.val_loss, reading.output_weight = float(val_loss), self._sensor.output_weight()
            reading.predictions = logits.detach().float().softmax(-1).cpu().numpy()
        elif rule.decision:
            reading.sample, reading.stands_for = self._sensor.sample(), self._sensor.stands_for
            reading.network = self._sensor.network
        if rule.decision and not self._losses and not any(e["loss"] for e in self.history):
            self._warn(
                "PilotLR has not been given the loss, and chooses worse without it. Call "
                "scheduler.step(loss), or scheduler.observe(loss) where a framework calls step()."
            )
        action = self._choose(rule.observe(reading))
        if self._distributed and (rule.decision or isinstance(rule, DirectRule)):
            # Sharded weights or other hardware could tip a choice, so one rank's counts for all.
            choice = torch.tensor(action, dtype=torch.float64, device=self._collective_device)
            dist.broadcast(choice, group=self._group, group_src=0)
            action = choice.item()
        rule.act(action)
        self._record("decision", action)
        self._losses = []

    def _choose(self, observation: np.ndarray) -> float:
        actions, self._memory = self._actor.act(observation[None], self._memory)
        return float(actions.item())

    def _record(self, reason: str, action: float | None) -> None:
        finite = [loss for loss in self._losses if math.isfinite(loss)]
        self.history.append(
            {
                "step": self.last_epoch,
                "reason": reason,
                "action": action,
                "level": self._rule.level,
                "lr": self._rule.rate(self.last_epoch),
                "loss": sum(finite) / len(finite) if finite else None,
            }
        )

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
        """A group that was added later is measured against the rates the optimizer began with."""
        self.base_lrs += map(_own_rate, self.optimizer.param_groups[len(self.base_lrs) :])
        rule = self._rule
        rate = rule.rate(min(self.last_epoch, rule.total_steps - 1))
        ratios = [base / self._unit if self._unit else 1.0 for base in self.base_lrs]
        return [min(rate * ratio, rule.max_lr) for ratio in ratios]

    def _write_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, base, rate in zip(
            self.optimizer.param_groups, self.base_lrs, self._last_lr, strict=False
        ):
            group.setdefault("initial_lr", base)
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        rule = self._rule
        last_of_window = self.last_epoch + 1 == rule.end and not rule.finished
        self._sensor.arm(last_of_window and isinstance(rule, LevelRule))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """It holds the controller too, so a run resumes unchanged after an upgrade."""
        return {
            "format": STATE_FORMAT,
            "last_epoch": self.last_epoch,
            "base_lrs": list(self.base_lrs),
            "unit": self._unit,
            "sampled_groups": self._sensor.groups,
            "unannounced_steps": self._sensor.steps,
            "rule": self._rule.state_dict(),
            "actor": dataclasses.asdict(self._actor.spec),
            "weights": dict(self._actor.state_dict()),
            "memory": torch.stack(self._memory),
            "losses": list(self._losses),
            "queued_losses": self._queue.peek(),
            "alarm": None if self._alarm is None else dataclasses.asdict(self._alarm),
            "history": [dict(entry) for entry in self.history],
            "warned": sorted(self._warned),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also writes the optimizer's rates, so the order of loading does not matter."""
        state = check_state(state_dict)
        self.last_epoch, self.base_lrs = state["last_epoch"], list(state["base_lrs"])
        self._unit, self._rule = state["unit"], rule_from_state(state["rule"])
        self._actor = checkpoints.build_actor(state["actor"], state["weights"])
        self._memory = (state["memory"][0].cpu(), state["memory"][1].cpu())
        self._sensor = Sensor(self.optimizer, state["sampled_groups"])
        self._sensor.steps = state["unannounced_steps"]
        self._losses, self._queue, self._observed = list(state["losses"]), LossQueue(), []
        for loss in state["queued_losses"]:
            self._queue.push(torch.tensor(loss))
        self._alarm = None if state["alarm"] is None else BlowUpAlarm(**state["alarm"])
        self.history = [dict(entry) for entry in state["history"]]
        self._warned = set(state["warned"])
        self._write_rates()


def _own_rate(group: dict[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"]))


def check_state(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict) or "rule" not in state or "format" not in state:
        raise UserError("This is not the state of a PilotLR. Save `scheduler.state_dict()`.")
    if state["format"] > STATE_FORMAT:
        raise UserError(
            f"The scheduler's state has the newer format {state['format']}. Upgrade lrpilot."
        )
    return state


def rates_of(state: dict[str, Any]) -> list[float]:
    """The rate of every step that a saved PilotLR has taken, for its fastest group."""
    rule = rule_from_state(check_state(state)["rule"]).restarted()
    entries, rates = list(reversed(state["history"])), []
    for step in range(min(state["last_epoch"], rule.total_steps)):
        while entries and entries[-1]["step"] == step:
            action = entries.pop()["action"]
            rule.back_off(BACK_OFF) if action is None else rule.act(action)
        rates.append(rule.rate(step))
    return rates
