"""An environment as a torch `IterableDataset`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from torch.utils.data import IterableDataset, get_worker_info

from lrpilot.errors import UserError
from lrpilot.wrappers.base import AnyWrapper, Reset, Step, ended, reset_mask
from lrpilot.wrappers.nested import in_kind, map_leaves

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = IterableDataset


class _Iteration(_Base):
    """Iterates through the `reset` and `step` of the wrapper that it is mixed into.

    A limit around an `EnvDataset` is given this too. If it only forwarded `send` to the data set,
    the steps would pass it by.
    """

    observation: Any = None
    terminated: Any = False
    truncated: Any = False
    info: dict[str, Any]
    _stale: np.ndarray | None = None  # [N]: ended, and not reset by the environment itself
    _calls = 0

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        mask = reset_mask(options, self._size)
        self.observation, self.info = super().reset(seed=seed, options=options)
        self._stale = ~mask if self._stale is None else self._stale & ~mask
        self._calls += 1
        return self.observation, self.info

    def step(self, action: Any) -> Step:
        result = super().step(action)
        self.observation, _, self.terminated, self.truncated, self.info = result
        self._stale = ended(result[2], result[3]) & (self._autoreset is AutoresetMode.DISABLED)
        self._calls += 1
        return result

    def send(self, actions: Any) -> Any:
        """Answers the latest observation, and returns the rewards. Tensors are accepted."""
        self._require_usable()
        if self._stale is None or self._stale.any():
            raise ResetNeeded("send() has no observation to answer: take the next one first")
        return self.step(map_leaves(self._for_env, actions))[1]

    def _for_env(self, action: Any) -> Any:
        return in_kind(action, self.observation)

    def __iter__(self) -> Iterator[Any]:
        self._require_usable()
        while not self.is_closed:
            if self._stale is None or self._stale.all():
                self.reset()
            elif self._stale.any():
                self.reset(options={"reset_mask": self._stale.copy()})
            else:
                calls = self._calls
                yield self.observation
                if self._calls == calls and not self.is_closed:
                    raise UserError(
                        "call send(actions) before taking the next observation; "
                        "a DataLoader needs batch_size=None"
                    )

    def _require_usable(self) -> None:
        if self.is_closed:
            raise ClosedEnvironmentError("the environment is closed")
        if get_worker_info() is not None:
            raise UserError("send() cannot reach a DataLoader's workers: use num_workers=0")


class EnvDataset(AnyWrapper):
    """Yields observations, each to be answered with `send(actions)`, which returns the rewards.

    Episodes follow each other until a limit, inside or outside this wrapper, closes the
    environment. `observation`, `terminated`, `truncated` and `info` hold the rest of the last step.
    """

    handed_outward = _Iteration

    def __init__(self, env: gym.Env | VectorEnv) -> None:
        super().__init__(env)
