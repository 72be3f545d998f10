"""One episode's bookkeeping on the host: its rule, its rewards and its end."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from lrpilot.control.driver import EpisodeDriver
from lrpilot.control.formulations import FORMULATIONS, PILOT, make_rule
from lrpilot.control.rules import OBSERVATION_BOUND, Reading, Rule
from lrpilot.envs.options import EnvOptions
from lrpilot.tasks.base import BaseTask

# Rewards stop getting worse here, so that there is room below them for a diverged trainee.
WORST_LOG_RISE = math.log(20)
WORST_LOSS = 100.0
_LEAST_LOSS = 1e-12
_TOLD_VALIDATIONS = 8  # in an episode, evenly spaced


def env_spaces(env_id: str, options: EnvOptions) -> tuple[spaces.Box, spaces.Space]:
    kind = FORMULATIONS[env_id, options.controls]
    reach = options.action_range or kind.action_range
    actions: dict[str, spaces.Space] = {
        "exponent": spaces.Box(-1.0, 1.0, (kind.actions,)),
        "factor": spaces.Box(1 / reach, reach, (kind.actions,)),
        "choice": spaces.Discrete(3),
    }
    shape = (len(kind.rule.feature_names),)
    return spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, shape), actions[kind.action]


def new_episode(
    env_id: str, options: EnvOptions, task: BaseTask, rng: np.random.Generator
) -> "Episode":
    if FORMULATIONS[env_id, options.controls].rule.observes_validation:
        return DirectEpisode(env_id, options, task, rng)
    return LevelEpisode(options, task)


class Episode(ABC):
    def __init__(
        self, env_id: str, options: EnvOptions, task: BaseTask, first: float | None
    ) -> None:
        traits, shape = task.traits, (task.steps, options.max_steps, options.action_range, first)
        rule = make_rule(
            env_id, *shape, traits.adaptive, options.controls, traits.momentum, traits.has_roles
        )
        backs_off = FORMULATIONS[env_id, options.controls].backs_off
        self.driver = EpisodeDriver(
            rule, backs_off if options.back_off is None else options.back_off
        )
        self.reward, self.terminated, self.truncated, self.diverged = 0.0, False, False, False
        self.train_loss = self.val_loss = self.objective = self.lr = 0.0
        self.task = task
        self.observation = np.zeros(0, dtype=np.float32)

    @property
    def rule(self) -> Rule:
        return self.driver.rule

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def info(self) -> dict[str, Any]:
        """Losses are the last finite ones; `val_loss` is that of the last validation."""
        return {
            "train_loss": self.train_loss,
            "val_loss": self.val_loss,
            "objective": self.objective,
            "lr": self.lr,
            "diverged": self.diverged,
            "progress": 1.0 if self.done else self.rule.end / self.rule.total_steps,
        }

    def start(self, reading: Reading, objective: float) -> None:
        self.objective = objective
        assert reading.val_loss is not None
        finite = math.isfinite(reading.val_loss)
        self.first_loss = reading.val_loss if finite else WORST_LOSS
        self.train_loss = self.val_loss = self.first_loss
        self.lr, self.observation = self.rule.level, self.driver.observe(reading)

    def finish_window(self, reading: Reading, objective: float | None) -> None:
        train_loss = sum(self.driver.losses) / len(self.driver.losses)
        val_loss = self.val_loss if reading.val_loss is None else reading.val_loss
        self.lr = self.rule.rate(self.rule.end - 1)
        self.diverged = self.terminated = not math.isfinite(train_loss + val_loss)
        if not self.diverged:
            self.train_loss, self.val_loss = train_loss, val_loss
            self.objective = self.objective if objective is None else objective
            if self.tells_validation:
                self.driver.observe_validation(val_loss)
            self.observation = self.driver.observe(reading)
        self._score()

    def act(self, action: Any) -> None:
        self.driver.act(action)

    @property
    def validates(self) -> bool:
        """Whether the current window ends with a validation."""
        return True

    @property
    def tells_validation(self) -> bool:
        """Whether the controller is told it, as by `PilotLR.observe_validation`."""
        return False

    @abstractmethod
    def _score(self) -> None: ...


class LevelEpisode(Episode):
    """The rewards add up to the log of the first validation loss over the last."""

    def __init__(self, options: EnvOptions, task: BaseTask) -> None:
        super().__init__(PILOT, options, task, options.initial_lr or task.start_level)
        self.val_freq, self.total = options.val_freq or 1, 0.0
        self.told = _TOLD_VALIDATIONS * task.gives_validation

    @property
    def validates(self) -> bool:
        due = self.rule.finished or self.rule.decision % self.val_freq == 0
        return due or self.tells_validation

    @property
    def tells_validation(self) -> bool:
        rule = self.rule
        return rule.begin * self.told // rule.total_steps < rule.end * self.told // rule.total_steps

    def _score(self) -> None:
        # This is the log of the ratio, carried on through zero for losses that can be negative.
        fall = math.asinh(self.first_loss / _LEAST_LOSS) - math.asinh(self.val_loss / _LEAST_LOSS)
        total = -WORST_LOG_RISE - 1 if self.diverged else max(fall, -WORST_LOG_RISE)
        self.reward, self.total = total - self.total, total
        self.terminated |= self.rule.finished


class DirectEpisode(Episode):
    """The reward is minus the validation loss."""

    def __init__(
        self, env_id: str, options: EnvOptions, task: BaseTask, rng: np.random.Generator
    ) -> None:
        first = options.initial_lr or float(rng.choice([1e-2, 1e-3, 1e-4]))
        super().__init__(env_id, options, task, first)
        self.rng, self.noise = rng, options.lr_noise
        self.recent: deque[float] = deque(maxlen=5)

    def act(self, action: Any) -> None:
        noisy = self.noise and self.rule.decision > 0
        self.driver.act(action, noise=float(self.rng.normal(0, self.noise)) if noisy else 0.0)

    def _score(self) -> None:
        if self.diverged:  # pays for every decision that it skips
            self.reward = -WORST_LOSS * (self.rule.decisions - self.rule.decision + 2)
            return
        self.reward = -min(self.val_loss, WORST_LOSS)
        self.recent.append(self.val_loss)
        self.terminated = len(self.recent) == 5 and max(self.recent) - min(self.recent) <= 1e-7
        self.truncated = self.rule.finished
