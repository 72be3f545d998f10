"""A different task from one episode to the next."""

import warnings
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lrpilot.errors import UserError
from lrpilot.wrappers.base import AnyWrapper, Reset, Step, ended, positive, reset_mask
from lrpilot.wrappers.nested import in_kind
from lrpilot.wrappers.task_setters import Task, task_setter


class _Schedule:
    """The tasks of one sub-environment. `upcoming` is that of its next episode."""

    def __init__(self, count: int, repeats: int, random: bool, start: int) -> None:
        self.count, self.repeats, self.random = count, repeats, random
        self.restart(start, seed=None)

    def restart(self, start: int, seed: int | None) -> None:
        # A child stream, because the environment draws from the same seed.
        self.rng = np.random.default_rng(seed).spawn(1)[0]
        self._move_to(start)

    def take(self) -> int:
        task_id = self.upcoming
        self.left -= 1
        if not self.left:
            self._move_to(task_id + 1)
        return task_id

    def _move_to(self, position: int) -> None:
        self.upcoming = int(self.rng.integers(self.count) if self.random else position % self.count)
        self.left = self.repeats


class MultiTaskEnvironment(AnyWrapper):
    """Moves each sub-environment on to another of `tasks` every `episodes_per_task` episodes.

    A task is a dict of settings. They go to the environment's `set_task` if it has one, and are
    otherwise set as attributes. `add_task_id` makes the observation
    `{"x": observation, "task_labels": id}`, and `add_task_info` puts the settings in
    `info["task"]`. A reset with a seed restarts the order: a cycle, at task `seed % len(tasks)`.
    """

    def __init__(
        self,
        env: gym.Env | VectorEnv,
        tasks: Sequence[Task],
        *,
        order: Literal["cycle", "random"] = "cycle",
        episodes_per_task: int = 1,
        add_task_id: bool = False,
        add_task_info: bool = False,
    ) -> None:
        tasks = list(tasks)
        if not tasks or not all(isinstance(task, Mapping) for task in tasks):
            raise UserError(f"tasks must be a list of one or more dicts of settings, not {tasks}")
        if order not in ("cycle", "random"):
            raise UserError(f"order must be 'cycle' or 'random', not {order!r}")
        repeats = positive("episodes_per_task", episodes_per_task)
        super().__init__(
            env,
            tasks=tasks,
            order=order,
            episodes_per_task=episodes_per_task,
            add_task_id=add_task_id,
            add_task_info=add_task_info,
        )
        self.tasks = [dict(task) for task in tasks]
        self.add_task_id = add_task_id
        self.add_task_info = add_task_info
        self._setter = task_setter(env, self.tasks)
        self._schedules = [
            _Schedule(len(tasks), repeats, order == "random", start=i) for i in range(self._size)
        ]
        self._task_ids = self._upcoming()
        self._resetting = np.zeros(self._size, dtype=bool)

        if self._autoreset is AutoresetMode.SAME_STEP and not self._setter.waits_for_reset:
            warnings.warn(
                "with same-step autoreset, a task's attributes are set just after the reset. If "
                "reset() reads them, put MultiTaskEnvironment around each sub-environment instead",
                stacklevel=2,
            )
        if add_task_id:
            labels = spaces.Discrete(len(tasks))
            if isinstance(env, VectorEnv):
                self.single_observation_space = spaces.Dict(
                    x=env.single_observation_space, task_labels=labels
                )
                labels = batch_space(labels, self._size)  # type: ignore[assignment]
            self.observation_space = spaces.Dict(x=env.observation_space, task_labels=labels)

    @property
    def task_id(self) -> Any:
        """The task of the latest observation: an integer, or [N] of them."""
        return self._task_ids.copy() if self.is_vector else self._task_ids[0]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        mask = reset_mask(options, self._size)
        for i in np.flatnonzero(mask).tolist():
            # Gymnasium's rule for sub-environments, so that it makes no difference whether this
            # wrapper is around the vector environment or around each of them.
            own = seed + i if isinstance(seed, int | np.integer) else seed and seed[i]
            if own is not None:
                self._schedules[i].restart(own, seed=own)
        self._set_upcoming(mask)
        observation, info = self.env.reset(seed=seed, options=options)
        self._resetting[mask] = False
        self._begin_episodes(mask)
        return self._label(observation, self.task_id), self._describe(info, mask)

    def step(self, action: Any) -> Step:
        if not self._setter.waits_for_reset:
            self._set_upcoming(self._resetting)
        observation, reward, terminated, truncated, info = self.env.step(action)
        done = ended(terminated, truncated)
        if self._autoreset is AutoresetMode.NEXT_STEP:
            self._begin_episodes(self._resetting)
            self._resetting = done
        elif self._autoreset is AutoresetMode.SAME_STEP and done.any():
            info = self._label_final(info, done)
            if not self._setter.waits_for_reset:
                self._set_upcoming(done)
            self._begin_episodes(done)
        info = self._describe(info, np.ones_like(done))
        return self._label(observation, self.task_id), reward, terminated, truncated, info

    def _upcoming(self) -> np.ndarray:
        return np.array([schedule.upcoming for schedule in self._schedules], dtype=np.int64)

    def _set_upcoming(self, mask: np.ndarray) -> None:
        # A limit under this wrapper may have closed the environment in this very call.
        if mask.any() and not self.is_closed:
            self._setter.apply(self._upcoming(), mask)

    def _begin_episodes(self, mask: np.ndarray) -> None:
        for i in np.flatnonzero(mask):
            self._task_ids[i] = self._schedules[i].take()
        if self._setter.waits_for_reset and self._autoreset is not AutoresetMode.DISABLED:
            # An episode ahead, since a same-step reset comes without notice.
            self._set_upcoming(mask)

    def _label(self, observation: Any, task_id: Any) -> Any:
        if not self.add_task_id:
            return observation
        return {"x": observation, "task_labels": in_kind(task_id, observation)}

    def _label_final(self, info: dict[str, Any], done: np.ndarray) -> dict[str, Any]:
        final = np.full(self._size, None, dtype=object)
        for i in np.flatnonzero(done):
            final[i] = self._label(info["final_obs"][i], self._task_ids[i])
        final_info = self._describe(info.get("final_info", {}), done)
        return {**info, "final_obs": final, "final_info": final_info}

    def _describe(self, info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
        if not self.add_task_info:
            return info
        # Not plain dicts: Gymnasium would merge those key by key into arrays typed by the first
        # sub-environment, where a 1 turns another's 0.5 into 0 and an "epoch" is an error.
        settings = np.full(self._size, None, dtype=object)
        for i in np.flatnonzero(mask):
            settings[i] = UserDict(self.tasks[self._task_ids[i]])
        if self.is_vector:
            return {**info, "task": settings, "_task": mask.copy()}
        return {**info, "task": settings[0]}
