"""One episode's bookkeeping on the host: its rule, its rewards and its end."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from lrpilot.control import rules
from lrpilot.control.rules import DirectRule, Reading
from lrpilot.envs import DISCRETE, PILOT
from lrpilot.envs.options import EnvOptions
from lrpilot.trainees.task import Task

# Rewards stop getting worse here, so that there is room below them for a diverged trainee.
WORST_LOG_RISE = math.log(20)
WORST_LOSS = 100.0
_LEAST_LOSS = 1e-12


def env_spaces(env_id: str, options: EnvOptions) -> tuple[spaces.Box, spaces.Space]:
    names = rules.LEVEL_FEATURES if env_id == PILOT else rules.DIRECT_FEATURES
    observations = spaces.Box(-rules.OBSERVATION_BOUND, rules.OBSERVATION_BOUND, (len(names),))
    if env_id == DISCRETE:
        return observations, spaces.Discrete(3)
    reach = options.action_range or rules.default_range(env_id)
    low, high = (-1.0, 1.0) if env_id == PILOT else (1 / reach, reach)
    return observations, spaces.Box(low, high, (1,))


class Episode(ABC):
    def __init__(self, env_id: str, options: EnvOptions, task: Task, first: float | None) -> None:
        shape = (task.steps, options.max_steps, options.action_range)
        self.rule = rules.make_rule(env_id, *shape, first, task.optimizer.adaptive)
        self.reward, self.terminated, self.truncated, self.diverged = 0.0, False, False, False
        self.train_loss = self.val_loss = self.lr = 0.0
        self.observation = np.zeros(0, dtype=np.float32)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def info(self) -> dict[str, Any]:
        """Losses are the last finite ones; `val_loss` is that of the last validation."""
        return {
            "train_loss": self.train_loss,
            "val_loss": self.val_loss,
            "lr": self.lr,
            "diverged": self.diverged,
        }

    def start(self, reading: Reading) -> None:
        assert reading.val_loss is not None
        finite = math.isfinite(reading.val_loss)
        self.first_loss = reading.val_loss if finite else WORST_LOSS
        self.train_loss = self.val_loss = self.first_loss
        self.lr, self.observation = self.rule.level, self.rule.observe(reading)

    def finish_window(self, reading: Reading) -> None:
        train_loss = sum(reading.losses) / len(reading.losses)
        val_loss = self.val_loss if reading.val_loss is None else reading.val_loss
        self.lr = self.rule.rate(self.rule.end - 1)
        self.diverged = self.terminated = not math.isfinite(train_loss + val_loss)
        if not self.diverged:
            self.train_loss, self.val_loss = train_loss, val_loss
            self.observation = self.rule.observe(reading)
        self._score()

    def act(self, action: Any) -> None:
        self.rule.act(action)

    @property
    def validates(self) -> bool:
        """Whether the current window ends with a validation."""
        return True

    @abstractmethod
    def _score(self) -> None: ...


class LevelEpisode(Episode):
    """The rewards add up to the log of the first validation loss over the last."""

    def __init__(self, options: EnvOptions, task: Task) -> None:
        super().__init__(PILOT, options, task, options.initial_lr or task.start_level)
        self.val_freq, self.total = options.val_freq or 1, 0.0

    @property
    def validates(self) -> bool:
        return self.rule.finished or self.rule.decision % self.val_freq == 0

    def _score(self) -> None:
        fall = math.log(max(self.first_loss, _LEAST_LOSS) / max(self.val_loss, _LEAST_LOSS))
        total = -WORST_LOG_RISE - 1 if self.diverged else max(fall, -WORST_LOG_RISE)
        self.reward, self.total = total - self.total, total
        self.terminated |= self.rule.finished


class DirectEpisode(Episode):
    """The reward is minus the validation loss."""

    rule: DirectRule

    def __init__(
        self, env_id: str, options: EnvOptions, task: Task, rng: np.random.Generator
    ) -> None:
        first = options.initial_lr or float(rng.choice([1e-2, 1e-3, 1e-4]))
        super().__init__(env_id, options, task, first)
        self.rng, self.noise = rng, options.lr_noise
        self.recent: deque[float] = deque(maxlen=5)

    def act(self, action: Any) -> None:
        noisy = self.noise and self.rule.decision > 0
        self.rule.act(action, float(self.rng.normal(0, self.noise)) if noisy else 0.0)

    def _score(self) -> None:
        if self.diverged:  # pays for every decision that it skips
            self.reward = -WORST_LOSS * (self.rule.decisions - self.rule.decision + 2)
            return
        self.reward = -min(self.val_loss, WORST_LOSS)
        self.recent.append(self.val_loss)
        self.terminated = len(self.recent) == 5 and max(self.recent) - min(self.recent) <= 1e-7
        self.truncated = self.rule.finished
