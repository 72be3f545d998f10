"""Random streams that belong to one trainee."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch


class PrivateRandomness:
    """A stream for weights, order and dropout that neither reads nor moves the caller's.

    With `others`, which are generators of the user's, it covers Python's and NumPy's too.
    """

    def __init__(
        self, device: torch.device, seed: int, others: Sequence[torch.Generator] | None = None
    ) -> None:
        generators = dict.fromkeys([torch.default_generator, *(others or ())])
        if device.type == "cuda":
            generators[torch.cuda.default_generators[device.index]] = None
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

    def _swap(self) -> None:
        for i, (read, write) in enumerate(self.access):
            current = read()
            write(self.states[i])
            self.states[i] = current

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
