"""One episode's bookkeeping on the host: its rule, its rewards and its end."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from lrpilot.control.driver import EpisodeDriver
from lrpilot.control.formulations import FORMULATIONS, make_rule
from lrpilot.control.rules import OBSERVATION_BOUND, Reading, Rule
from lrpilot.control.timetable import stretch_at
from lrpilot.envs.options import EnvOptions
from lrpilot.envs.returns import DIVERGED_RETURN, RewardScale
from lrpilot.tasks.base import BaseTask

WORST_LOSS = 100.0


def env_spaces(env_id: str, options: EnvOptions) -> tuple[spaces.Box, spaces.Space]:
    kind = FORMULATIONS[env_id, options.controls]
    most = options.action_range or kind.action_range
    actions: dict[str, spaces.Space] = {
        "exponent": spaces.Box(-1.0, 1.0, (kind.actions,)),
        "factor": spaces.Box(1 / most, most, (kind.actions,)),
        "choice": spaces.Discrete(3),
    }
    shape = (len(kind.rule.feature_names),)
    return spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, shape), actions[kind.action]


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
        traits, usual = task.traits, None if options.initial_lr else self._first_level()
        shape = (task.steps, options.max_steps, options.action_range, options.initial_lr)
        steered = (options.controls, traits.momentum, traits.has_roles)
        rule = make_rule(
            env_id,
            *shape,
            traits.adaptive,
            *steered,
            usual,
            traits.plain_steps,
            steps_per_epoch=task.steps_per_epoch,
            decay_unit=traits.decay_unit,
            first_momentum=traits.first_momentum,
            gain_boost=traits.gain_boost,
        )
        backs_off = FORMULATIONS[env_id, options.controls].backs_off
        self.driver = EpisodeDriver(
            rule, backs_off if options.back_off is None else options.back_off
        )
        self.terminated = self.truncated = self.diverged = False
        self.waiting = False  # for a gradient, before the next decision
        self.reward = self.total = self.train_loss = self.val_loss = self.objective = self.lr = 0.0
        self.val_losses: deque[float] = deque(maxlen=5)
        self.observation = np.zeros(0, dtype=np.float32)

    @property
    def rule(self) -> Rule:
        return self.driver.rule

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def validates(self) -> bool:
        """Whether the current window ends with a validation, for the reward."""
        due = self.rule.decision % (self.options.val_freq or 1) == 0 and not self.waiting
        return due or self.rule.finished or self.ends_stretch

    @property
    def ends_stretch(self) -> bool:
        """Whether the current window is the last of a stretch that others follow."""
        rule = self.rule
        begun = (rule.begin - rule.timetable.waited) / rule.planned_steps
        before, after = stretch_at([begun, rule.progress], self.options.stretches)
        return bool(after > before) and not rule.finished

    @property
    def validation_steps(self) -> list[int]:
        """After these steps of the window, the controller is told the validation loss."""
        steps = range(self.rule.begin, min(self.rule.end, self.rule.total_steps - 1))
        return [i for i, step in enumerate(steps) if self.task.validates_after(step)]

    @property
    def info(self) -> dict[str, Any]:
        """Values are the last finite ones; `val_loss` and `objective` are the last validation's."""
        return {
            "train_loss": self.train_loss,
            "val_loss": self.val_loss,
            "objective": self.objective,
            "lr": self.lr,
            "diverged": self.diverged,
            "progress": 1.0 if self.done else self.rule.end / self.rule.total_steps,
        }

    def start(self, reading: Reading, objective: float) -> None:
        assert reading.val_loss is not None
        finite = math.isfinite(reading.val_loss)
        self.train_loss = self.val_loss = reading.val_loss if finite else WORST_LOSS
        unknown = self.val_loss if self.scale.is_loss else 0.0
        self.first_objective = self.objective = objective if math.isfinite(objective) else unknown
        self.lr, self.observation = self.rule.level, self.driver.observe(reading)

    def act(self, action: Any) -> None:
        self.driver.act(action)

    def finish_window(self, reading: Reading, objective: float | None, has_gradient: bool) -> None:
        """`has_gradient` is about all of the weights, where the reading is about a sample."""
        driver, rule = self.driver, self.rule
        reading.pretrained = self.task.traits.pretrained
        train_loss = sum(driver.losses) / len(driver.losses)
        val_loss = self.val_loss if reading.val_loss is None else reading.val_loss
        # A metric such as a correlation may be undefined for a while. Only the last must exist.
        if objective is None or not (math.isfinite(objective) or rule.finished):
            objective = self.objective
        self.lr, self.waiting = rule.rate(rule.end - 1), False
        self.diverged = self.terminated = not math.isfinite(train_loss + val_loss + objective)
        if not self.diverged:
            self.train_loss, self.val_loss, self.objective = train_loss, val_loss, objective
            self.scale.see(objective, driver.losses)
            decides = not (rule.finished or rule.observes_validation)
            self.waiting = decides and driver.waits(reading, has_gradient)
            if self.waiting:
                return
            self.observation = driver.observe(reading)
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
        self.terminated |= self.rule.finished


class DirectEpisode(Episode):
    """The reward is minus the validation loss, or the metric, turned so that more is better."""

    def _first_level(self) -> float:
        return float(self.rng.choice([1e-2, 1e-3, 1e-4]))

    def act(self, action: Any) -> None:
        spread = self.options.lr_noise if self.rule.decision else 0.0
        self.driver.act(action, noise=float(self.rng.normal(0, spread)) if spread else 0.0)

    def _score(self) -> None:
        if self.diverged:  # pays for every decision that it skips
            self.reward = -WORST_LOSS * (self.rule.decisions - self.rule.decision + 2)
            return
        self.reward = -min(self.scale.cost(self.objective), WORST_LOSS)
        self.val_losses.append(self.val_loss)
        self.terminated = len(self.val_losses) == 5 and bool(np.ptp(self.val_losses) <= 1e-7)
        self.truncated = self.rule.finished
