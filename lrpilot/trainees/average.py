"""An average of a trainee's weights, on which a run can be scored before its rate has fallen."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_SHARE = 0.3  # of the latest window's end


class WindowAverage:
    """A high rate leaves noise in the weights, which hides what it has gained for the run."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self.means = [tensor.clone() for tensor in self.tensors]

    def add(self) -> None:
        torch._foreach_lerp_(self.means, self.tensors, _SHARE)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        own = [tensor.clone() for tensor in self.tensors]
        torch._foreach_copy_(self.tensors, self.means)
        try:
            yield
        finally:
            torch._foreach_copy_(self.tensors, own)
