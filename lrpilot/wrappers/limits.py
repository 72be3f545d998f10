"""Budgets of episodes and of observations. A spent budget closes the environment."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode, VectorEnv

from lrpilot.wrappers.base import AnyWrapper, Reset, Step, ended, layers, positive, reset_mask


class _Limit(AnyWrapper):
    def __init__(self, env: gym.Env | VectorEnv, option: str, limit: int) -> None:
        super().__init__(env, **{option: limit})
        self.limit = positive(option, limit)
        self.count = 0
        self._option = option

    def _spend(self, amount: int) -> None:
        self.count += int(amount)
        if self.count >= self.limit:
            self.close()

    def _require_open(self) -> None:
        if not self.is_closed:
            return
        for layer in layers(self):
            if isinstance(layer, _Limit) and layer.count >= layer.limit:
                raise ClosedEnvironmentError(
                    f"the environment was closed on reaching {layer._option}={layer.limit}"
                )
        raise ClosedEnvironmentError("the environment is closed")


class EpisodeLimit(_Limit):
    """Closes the environment once `max_episodes` have ended, over all sub-environments.

    An episode that a reset cuts short, after at least one step, counts too and gives a warning.
    """

    def __init__(self, env: gym.Env | VectorEnv, max_episodes: int) -> None:
        super().__init__(env, "max_episodes", max_episodes)
        self._under_way = np.zeros(self._size, dtype=bool)
        self._over = np.zeros(self._size, dtype=bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        self._require_open()
        mask = reset_mask(options, self._size)
        abandoned = int(np.count_nonzero(self._under_way & mask))
        if abandoned:
            warnings.warn(
                f"reset() abandons {abandoned} unfinished episode(s), "
                f"which count towards max_episodes={self.limit}",
                RuntimeWarning,
                stacklevel=2,
            )
        result = self.env.reset(seed=seed, options=options)
        self._under_way[mask] = self._over[mask] = False
        self._spend(abandoned)
        return result

    def step(self, action: Any) -> Step:
        self._require_open()
        result = self.env.step(action)
        done = ended(result[2], result[3])
        # Where the episode was already over, this step only reset it or repeated its end.
        played = ~self._over
        self._under_way = played & ~done
        self._over = done & (self._autoreset is not AutoresetMode.SAME_STEP)
        self._spend(int(np.count_nonzero(played & done)))
        return result


class ObservationLimit(_Limit):
    """Closes the environment after the call that brings its observations to `max_steps`.

    Those from resets count too, and a batch from N sub-environments counts as N.
    """

    def __init__(self, env: gym.Env | VectorEnv, max_steps: int) -> None:
        super().__init__(env, "max_steps", max_steps)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        self._require_open()
        result = self.env.reset(seed=seed, options=options)
        self._spend(self._size)
        return result

    def step(self, action: Any) -> Step:
        self._require_open()
        result = self.env.step(action)
        self._spend(self._size)
        return result
