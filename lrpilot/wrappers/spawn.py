"""Subprocess vector environments that stay off the GPU."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv

from lrpilot.errors import UserError


def spawn_cpu_envs(env_fns: Sequence[Callable[[], gym.Env]], **options: Any) -> AsyncVectorEnv:
    """An `AsyncVectorEnv`, with these `options`, whose spawned processes see no CUDA device.

    Each also gets one thread for arithmetic, unless `OMP_NUM_THREADS` is set.
    """
    if not env_fns:
        raise UserError("spawn_cpu_envs needs at least one function that makes an environment")
    # Inherited, not set in the child: it imports the main script before any code of ours runs.
    for_children = {
        "CUDA_VISIBLE_DEVICES": "-1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    with _environment(for_children) as own:
        factories = [functools.partial(_make, env_fn, os.getpid(), own) for env_fn in env_fns]
        return AsyncVectorEnv(factories, context="spawn", **options)


def _make(env_fn: Callable[[], gym.Env], parent: int, own: Mapping[str, str | None]) -> gym.Env:
    # Gymnasium also makes one environment in the parent. CUDA reads its variable only once, so
    # starting it there with the children's value would cost the parent its GPU for good.
    with _environment(own if os.getpid() == parent else {}):
        return env_fn()


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[dict[str, str | None]]:
    previous = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield previous
    finally:
        _assign(previous)


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
