"""Random streams that belong to one trainee."""

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

_STRIDE = 0x9E3779B1  # odd, so that no two of 2**32 runs share a seed


class PrivateRandomness:
    """A stream for weights, order and dropout that neither reads nor moves the caller's.

    With `others`, which are generators of the user's, it covers Python's and NumPy's too.
    """

    def __init__(
        self, device: torch.device, seed: int, others: Sequence[torch.Generator] | None = None
    ) -> None:
        generators = dict.fromkeys([torch.default_generator, *(others or ())])
        if device.type == "cuda":
            torch.cuda.init()  # until then it has no generators
            index = torch.cuda.current_device() if device.index is None else device.index
            generators[torch.cuda.default_generators[index]] = None
        self.access: list[Any] = [
            (generator.get_state, generator.set_state) for generator in generators
        ]
        self.states: list[Any] = [
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in generators
        ]
        if others is not None:
            self.access.append((random.getstate, random.setstate))
            self.access.append((np.random.get_state, np.random.set_state))
            self.states += [random.Random(seed).getstate()]
            self.states += [np.random.RandomState(seed % 2**32).get_state()]

    def swap(self) -> None:
        for i, (read, write) in enumerate(self.access):
            current = read()
            write(self.states[i])
            self.states[i] = current

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()


class _SeededAs:
    """Stands in for the default generator inside `torch.manual_seed`, however that is imported."""

    def __init__(self, varied: Callable[[Any], int]) -> None:
        self.varied = varied

    def manual_seed(self, seed: int) -> torch.Generator:
        return torch.default_generator.manual_seed(self.varied(seed))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)


@contextlib.contextmanager
def seeds_varied(run: int) -> Iterator[None]:
    """A seed that a model's builder sets is combined with the run's, or all runs would be one."""

    def varied(seed: Any) -> Any:
        is_number = isinstance(seed, int | np.integer)
        return (operator.index(seed) + run * _STRIDE) % 2**32 if is_number else seed

    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*map(varied, args[:1]), **{key: varied(v) for key, v in kwargs.items()})

    setters = [(random, "seed"), (np.random, "seed")]
    setters += [(torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.random, "default_generator", _SeededAs(varied)))
        for owner, name in setters:
            varying = functools.partial(call, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, varying))
        yield


def own_stream_once_seeded(
    batches: Iterator[Any], device: torch.device, seed: int
) -> Iterator[Any]:
    """A loader that calls `torch.manual_seed` keeps that stream, and the run goes on from `seed`.

    Its own seed is heeded, since that may decide the data itself, or its split.
    """
    while True:
        before, batch = torch.initial_seed(), next(batches)
        if torch.initial_seed() != before:
            break
        yield batch
    loaders = PrivateRandomness(device, seed, others=())
    loaders.swap()
    while True:
        yield batch
        with loaders.active():
            batch = next(batches)
