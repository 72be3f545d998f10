"""One wrapper class for both single and vector environments.

Gymnasium has two unrelated base classes for wrappers, and checks for them with `isinstance`.
`AnyWrapper` adds the right one when an instance is made.
"""

import functools
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from lrpilot.errors import UserError
from lrpilot.wrappers.nested import to_numpy

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, Any, Any, Any, dict[str, Any]]

if TYPE_CHECKING:
    # The rest of the bases are only known at run time.
    _Base = Any
else:
    _Base = RecordConstructorArgs


class AnyWrapper(_Base):
    """A `gymnasium.Wrapper` around an `Env`, and a `VectorWrapper` around a `VectorEnv`."""

    # A mixin that this wrapper, and every AnyWrapper put around it, is given.
    handed_outward: type | None = None

    def __new__(cls, env: gym.Env | VectorEnv, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(env, gym.Env | VectorEnv):
            raise TypeError(f"{cls.__name__} wraps a Gymnasium environment, not {env!r}")
        offered = (getattr(layer, "handed_outward", None) for layer in (cls, *layers(env)))
        mixin = next(filter(None, offered), None)
        return _allocate(vars(cls).get("_public", cls), isinstance(env, VectorEnv), mixin)

    def __init__(self, env: gym.Env | VectorEnv, **options: Any) -> None:
        """`options` are recorded, so that `env.spec.make()` can rebuild the wrapper."""
        RecordConstructorArgs.__init__(self, **options)
        self.is_vector = isinstance(env, VectorEnv)
        base: Any = VectorWrapper if self.is_vector else gym.Wrapper
        base.__init__(self, env)
        self._size = env.num_envs if isinstance(env, VectorEnv) else 1
        self._autoreset = autoreset_mode(env)
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return _allocate, (self._public, self.is_vector, self.handed_outward), self.__dict__

    @property
    def is_closed(self) -> bool:
        """Whether this wrapper, or any layer under it, has been closed."""
        return any(
            layer._closed if isinstance(layer, AnyWrapper) else getattr(layer, "closed", 0) is True
            for layer in layers(self)
        )

    def close(self, **kwargs: Any) -> None:
        if not self.is_closed:
            self.env.close(**kwargs)
        self._closed = True


def _allocate(public: type, is_vector: bool, mixin: type | None) -> Any:
    return object.__new__(_complete(public, is_vector, mixin))


@functools.cache
def _complete(public: type, is_vector: bool, mixin: type | None) -> type:
    bases = (mixin, public, VectorWrapper if is_vector else gym.Wrapper)
    namespace = {"__module__": public.__module__, "_public": public, "handed_outward": mixin}
    return type(public.__name__, tuple(filter(None, bases)), namespace)


def layers(env: Any) -> Iterator[Any]:
    """`env` and everything that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers(env.env)


def autoreset_mode(env: gym.Env | VectorEnv) -> AutoresetMode:
    if not isinstance(env, VectorEnv):
        return AutoresetMode.DISABLED
    # The attribute comes first: in Gymnasium 1.2, vector environments of one class share their
    # metadata, so it holds the mode of whichever was made last.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def reset_mask(options: dict[str, Any] | None, size: int) -> np.ndarray:
    """The sub-environments that a reset touches. Ask first: Gymnasium pops the option."""
    mask = np.array(to_numpy((options or {}).get("reset_mask", np.ones(size))), dtype=bool)
    if mask.shape != (size,):
        raise UserError(f"reset_mask must have shape ({size},), not {mask.shape}")
    return mask


def ended(terminated: Any, truncated: Any) -> np.ndarray:
    """[N] flags, with N = 1 for a single environment."""
    return np.atleast_1d(np.logical_or(to_numpy(terminated), to_numpy(truncated)))


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UserError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
