"""One episode's bookkeeping on the host: its controller, its rewards and its end."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from lrpilot.control.controller import Controller
from lrpilot.control.controls import ACTIONS
from lrpilot.control.features import Reading
from lrpilot.control.formulations import FORMULATIONS, make_schedule
from lrpilot.control.rules import FEATURES, OBSERVATION_BOUND
from lrpilot.control.schedule import Schedule, stretch_at
from lrpilot.envs.options import EnvOptions
from lrpilot.envs.returns import DIVERGED_RETURN, RewardScale
from lrpilot.tasks.base import BaseTask

WORST_LOSS = 100.0


def env_spaces(env_id: str, options: EnvOptions) -> tuple[spaces.Box, spaces.Space]:
    form = FORMULATIONS[env_id, options.controls]
    most = options.action_range or form.action_range
    count = len(ACTIONS) if form.kind == "all" else 1
    actions: dict[str, spaces.Space] = {
        "exponent": spaces.Box(-1.0, 1.0, (count,)),
        "factor": spaces.Box(1 / most, most, (count,)),
        "choice": spaces.Discrete(3),
    }
    shape = (len(FEATURES[form.kind]),)
    return spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, shape), actions[form.action]


class Episode(ABC):
    def __init__(
        self,
        env_id: str,
        options: EnvOptions,
        task: BaseTask,
        scale: RewardScale,
        rng: np.random.Generator,
    ) -> None:
        self.options, self.task, self.scale, self.rng = options, task, scale, rng
        usual = None if options.initial_lr else self._first_level()
        settings = vars(options) | {"env": env_id}
        schedule = make_schedule(
            settings, task.traits, task.steps, task.steps_per_epoch, None, usual
        )
        backs_off = schedule.kind == "all" if options.back_off is None else options.back_off
        self.controller = Controller(schedule, backs_off)
        self.terminated = self.truncated = self.diverged = False
        self.waiting = False  # for a gradient, before the next decision
        self.reward = self.total = self.train_loss = self.val_loss = self.objective = self.lr = 0.0
        self.val_losses: deque[float] = deque(maxlen=5)
        self.validations: list[float] = []  # that the controller has yet to be told
        self.observation = np.zeros(0, dtype=np.float32)

    @property
    def schedule(self) -> Schedule:
        return self.controller.schedule

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def validates(self) -> bool:
        """Whether the current window ends with a validation, for the reward."""
        due = self.schedule.decision % (self.options.val_freq or 1) == 0 and not self.waiting
        return due or self.schedule.in_last_window or self.ends_stretch

    @property
    def ends_stretch(self) -> bool:
        """Whether the current window is the last of a stretch that others follow."""
        schedule = self.schedule
        begun = (schedule.begin - schedule.waited) / schedule.planned_steps
        before, after = stretch_at([begun, schedule.progress], self.options.stretches)
        return bool(after > before) and not schedule.in_last_window

    @property
    def validation_steps(self) -> list[int]:
        """After these steps of the window, the controller is told the validation loss."""
        steps = range(self.schedule.begin, min(self.schedule.end, self.schedule.total_steps - 1))
        return [i for i, step in enumerate(steps) if self.task.validates_after(step)]

    def observe_validations(self, losses: dict[int, float]) -> None:
        """By step of the window. Pilot decides within its step, before a validation can follow."""
        self.validations += [losses[step] for step in self.validation_steps]
        last = self.schedule.end - self.schedule.begin - 1
        late = self.schedule.traits.is_pilot and last in self.validation_steps
        while len(self.validations) > late:
            self.controller.validation.observe(self.validations.pop(0))

    @property
    def info(self) -> dict[str, Any]:
        """Values are the last finite ones; `val_loss` and `objective` are the last validation's."""
        return {
            "train_loss": self.train_loss,
            "val_loss": self.val_loss,
            "objective": self.objective,
            "lr": self.lr,
            "diverged": self.diverged,
            "progress": 1.0 if self.done else self.schedule.end / self.schedule.total_steps,
        }

    def start(self, reading: Reading, objective: float) -> None:
        assert reading.val_loss is not None
        finite = math.isfinite(reading.val_loss)
        self.train_loss = self.val_loss = reading.val_loss if finite else WORST_LOSS
        unknown = self.val_loss if self.scale.is_loss else 0.0
        self.first_objective = self.objective = objective if math.isfinite(objective) else unknown
        self.lr, self.observation = self.schedule.level, self.controller.observe(reading)

    def act(self, action: Any) -> None:
        self.controller.act(action)

    def finish_window(self, reading: Reading, objective: float | None) -> None:
        controller, schedule = self.controller, self.schedule
        train_loss = sum(controller.losses) / len(controller.losses)
        val_loss = self.val_loss if reading.val_loss is None else reading.val_loss
        # A metric such as a correlation may be undefined for a while. Only the last must exist.
        if objective is None or not (math.isfinite(objective) or schedule.in_last_window):
            objective = self.objective
        self.lr, self.waiting = schedule.controls(schedule.end - 1).rate, False
        self.diverged = self.terminated = not math.isfinite(train_loss + val_loss + objective)
        if not self.diverged:
            self.train_loss, self.val_loss, self.objective = train_loss, val_loss, objective
            self.scale.see(objective, controller.losses)
            self.waiting = not schedule.in_last_window and controller.skips_window(reading)
            if self.waiting:
                return
            self.observation = controller.observe(reading)
        self._score()

    @abstractmethod
    def _first_level(self) -> float | None: ...

    @abstractmethod
    def _score(self) -> None: ...


class LevelEpisode(Episode):
    """The rewards add up to how far the objective has come: see `RewardScale`."""

    def _first_level(self) -> float | None:
        return self.task.start_level

    def _score(self) -> None:
        earned = self.scale.earned(self.first_objective, self.objective)
        total = DIVERGED_RETURN if self.diverged else earned
        self.reward, self.total = total - self.total, total
        self.terminated |= self.schedule.in_last_window


class DirectEpisode(Episode):
    """The reward is minus the validation loss, or the metric, turned so that more is better."""

    def _first_level(self) -> float:
        return float(self.rng.choice([1e-2, 1e-3, 1e-4]))

    def act(self, action: Any) -> None:
        spread = self.options.lr_noise if self.schedule.decision else 0.0
        self.controller.act(action, noise=float(self.rng.normal(0, spread)) if spread else 0.0)

    def _score(self) -> None:
        if self.diverged:  # pays for every decision that it skips
            self.reward = -WORST_LOSS * (self.schedule.decisions - self.schedule.decision + 2)
            return
        self.reward = -min(self.scale.cost(self.objective), WORST_LOSS)
        self.val_losses.append(self.val_loss)
        self.terminated = len(self.val_losses) == 5 and bool(np.ptp(self.val_losses) <= 1e-7)
        self.truncated = self.schedule.in_last_window
