"""A convolution along one axis, written as three small matrices.

Every plan computes `y = collect @ ((spread @ x) * (mix @ w))`. The rows of `mix` are the
multiplications; across channels each becomes a matrix product, so the plan with the fewest rows is
the fastest. Two axes combine by Kronecker product.
"""

from dataclasses import dataclass

import numpy as np

# Small points of both signs keep float32 rounding low. The sixth point is infinity.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


@dataclass(frozen=True)
class Axis:
    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def outputs(self) -> int:
        reach = self.dilation * (self.kernel - 1) + 1
        return (self.size + 2 * self.padding - reach) // self.stride + 1

    @property
    def pairs(self) -> list[tuple[int, int, int]]:
        """Every (output, tap, input) in which the tap touches data and not padding."""
        return [
            (output, tap, source)
            for output in range(self.outputs)
            for tap in range(self.kernel)
            if 0
            <= (source := output * self.stride + tap * self.dilation - self.padding)
            < self.size
        ]

    @property
    def taps(self) -> list[int]:
        """The taps that touch data for at least one output."""
        return sorted({tap for _, tap, _ in self.pairs})

    @property
    def dense(self) -> bool:
        """Whether every output uses all of those taps."""
        return len(self.pairs) == self.outputs * len(self.taps)


@dataclass(frozen=True)
class Plan:
    spread: np.ndarray  # [products, inputs]
    mix: np.ndarray  # [products, live taps]
    collect: np.ndarray  # [outputs, products]


def plan_axis(axis: Axis) -> Plan | None:
    """The best plan for this axis, or None where the library's convolution is faster."""
    if (axis.kernel, axis.stride, axis.padding, axis.dilation) == (3, 1, 1, 1):
        if axis.size == 2:
            return _karatsuba()
        if axis.size in (3, 4):  # tiling larger maps is no faster than oneDNN: it leaves the cache
            return _toom_cook(axis.size)
    return _pair_by_pair(axis) if 0 < len(axis.pairs) <= 5 else None


def _pair_by_pair(axis: Axis) -> Plan:
    outputs, taps, sources = (list(column) for column in zip(*axis.pairs, strict=True))
    return Plan(
        spread=np.eye(axis.size)[sources],
        mix=np.eye(axis.kernel)[taps][:, axis.taps],
        collect=np.eye(axis.outputs)[:, outputs],
    )


def _karatsuba() -> Plan:
    """Three products for the four of a 2x2 Toeplitz matrix."""
    return Plan(
        spread=np.array([[1.0, 1.0], [0.0, 1.0], [1.0, 0.0]]),
        mix=np.array([[0.0, 1.0, 0.0], [0.0, -1.0, 1.0], [1.0, -1.0, 0.0]]),
        collect=np.array([[1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]),
    )


def _toom_cook(size: int) -> Plan:
    """Six products for four outputs: polynomial multiplication by evaluation, transposed."""

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    interpolate, pad = np.linalg.inv(evaluate(6)).T, np.eye(6, size, k=-1)
    return Plan(interpolate @ pad, evaluate(3), evaluate(4).T[:size])
