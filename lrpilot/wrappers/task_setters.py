"""How a task's settings reach each kind of environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from lrpilot.errors import UserError

Task = Mapping[str, Any]


class SetTaskCalls:
    """For environments with a `set_task` method, which takes effect at their next reset."""

    waits_for_reset = True

    def __init__(self, env: gym.Env | VectorEnv, tasks: Sequence[Task]) -> None:
        if any(task.keys() != tasks[0].keys() for task in tasks):
            raise UserError(
                "every task must name the same settings, or one would inherit those of the task "
                f"before it; got {[sorted(task) for task in tasks]}"
            )
        self.env: Any = env.unwrapped if isinstance(env, VectorEnv) else env
        self.tasks = tasks
        # A bad task fails now, and not when its turn comes.
        size = env.num_envs if isinstance(env, VectorEnv) else 1
        for task_id in reversed(range(len(tasks))):
            self.apply(np.full(size, task_id), changed=np.arange(size) == 0)

    def apply(self, task_ids: np.ndarray, changed: np.ndarray) -> None:
        env = self.env
        if isinstance(env, AsyncVectorEnv):
            # This is `call_async`, which cannot give each process its own arguments.
            for pipe, task_id in zip(env.parent_pipes, task_ids, strict=True):
                pipe.send(("_call", ("set_task", (), dict(self.tasks[task_id]))))
            env._state = AsyncState.WAITING_CALL
            env.call_wait()
            return
        for index in np.flatnonzero(changed).tolist():
            task = self.tasks[task_ids[index]]
            if isinstance(env, SyncVectorEnv):
                env.envs[index].get_wrapper_attr("set_task")(**task)
            elif isinstance(env, VectorEnv):
                self.env.set_task(index, **task)
            else:
                env.get_wrapper_attr("set_task")(**task)


class Attributes:
    """For other environments. An attribute that a task leaves out gets its original value."""

    waits_for_reset = False

    def __init__(self, env: gym.Env | VectorEnv, tasks: Sequence[Task]) -> None:
        self.env: Any = env.unwrapped if isinstance(env, VectorEnv) else env
        self.tasks = tasks
        names = sorted({name for task in tasks for name in task})
        unknown = [name for name in names if not _has(env, name)]
        if unknown:
            raise UserError(f"{env.unwrapped} has no attribute {', '.join(map(repr, unknown))}")
        self.originals = {name: self._read(name) for name in names}

    def _read(self, name: str) -> Sequence[Any]:
        if isinstance(self.env, SyncVectorEnv | AsyncVectorEnv):
            return self.env.get_attr(name)
        if isinstance(self.env, VectorEnv):
            value = getattr(self.env, name)
            if np.shape(value) not in ((), (self.env.num_envs,)):
                raise UserError(f"{name!r} of {self.env} is not one value a sub-environment")
            return list(np.broadcast_to(value, self.env.num_envs))
        return [self.env.get_wrapper_attr(name)]

    def apply(self, task_ids: np.ndarray, changed: np.ndarray) -> None:
        for name, originals in self.originals.items():
            values = list(self._read(name))
            for index in np.flatnonzero(changed).tolist():
                values[index] = self.tasks[task_ids[index]].get(name, originals[index])
            if isinstance(self.env, SyncVectorEnv | AsyncVectorEnv):
                self.env.set_attr(name, values)
            elif isinstance(self.env, VectorEnv):
                # A native vector environment computes on [N] arrays, where these broadcast.
                setattr(self.env, name, np.array(values))
            else:
                self.env.set_wrapper_attr(name, values[0])


def task_setter(env: gym.Env | VectorEnv, tasks: Sequence[Task]) -> SetTaskCalls | Attributes:
    return SetTaskCalls(env, tasks) if _has(env, "set_task") else Attributes(env, tasks)


def _has(env: gym.Env | VectorEnv, name: str) -> bool:
    if not isinstance(env, VectorEnv):
        return env.has_wrapper_attr(name)
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        return all(base.call("has_wrapper_attr", name))
    return hasattr(base, name)
