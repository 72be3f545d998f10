"""Evens out a matrix's gradient: the few directions that dominate it are shrunk to the rest.

Shampoo and SOAP do so for every direction, with a full covariance of the rows and of the columns.
Most of their gain lies in the strongest ones, which subspace iteration finds at a cost and a state
that grow with their number alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_YOUNG, _SEE_EVERY, _REFRESH_EVERY = 5, 2, 10  # steps; a young sketch does both at every one
_MEMORY = 0.9  # of a sketch, at each update
_FAINTEST = 1e-3  # of the strongest direction's variance; none is shrunk further than to this
_KEPT = 1e-6  # of the old basis, so that a gradient of low rank does not lose it any columns


@dataclass
class Side:
    """The strongest directions among a matrix's rows, or among its columns."""

    basis: Tensor  # [size, rank], orthonormal
    sketch: Tensor  # the gradients' covariance times the basis
    change: Tensor  # [rank]: each direction's factor, minus 1

    @classmethod
    def blank(cls, size: int, rank: int, like: Tensor) -> "Side":
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(size, rank, generator=generator, dtype=torch.float32, device="cpu")
        basis = torch.linalg.qr(noise).Q.contiguous().to(like)
        return cls(basis, torch.zeros_like(basis), basis.new_zeros(rank))

    def see(self, rows: Tensor, share: Tensor) -> None:
        """`rows` is [any, size]. With a `share` of 0 they need not be finite."""
        news = (rows.T @ (rows @ self.basis)).nan_to_num_(0.0, 0.0, 0.0)
        self.sketch.mul_(_MEMORY).addcmul_(news, share)


@dataclass
class Whitener:
    height: int  # of the gradient, as a matrix
    sides: list[Side | None]  # among its rows, and among its columns
    age: int = 0  # steps

    @classmethod
    def blank(cls, weight: Tensor, height: int, ranks: tuple[int, int]) -> "Whitener":
        like = torch.empty(0, dtype=_exact(weight), device=weight.device)
        pairs = zip((weight.numel() // height, height), ranks, strict=True)
        return cls(height, [Side.blank(size, rank, like) if rank else None for size, rank in pairs])

    def _matrix(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(self.height, -1).to(_exact(gradient))

    def looks_at(self, step: int) -> bool:
        """Call it once a step. If it does look, `see` must follow."""
        self.age += 1
        return any(self.sides) and (self.age <= _YOUNG or step % _SEE_EVERY == 0)

    def see(self, gradient: Tensor, step: int, share: Tensor) -> list[Side]:
        """Returns the sides that are due for a `refresh`."""
        matrix, young = self._matrix(gradient), self.age <= _YOUNG
        for side, rows in zip(self.sides, (matrix, matrix.T), strict=True):
            if side is not None:
                side.see(rows, share.to(rows.device))
        return [side for side in self.sides if side and (young or step % _REFRESH_EVERY == 0)]

    def whiten(self, gradient: Tensor) -> Tensor:
        matrix, (rows, columns) = self._matrix(gradient), self.sides
        if rows is not None:
            matrix = matrix.addmm((matrix @ rows.basis).mul_(rows.change), rows.basis.T)
        if columns is not None:
            add = matrix.addmm if rows is None else matrix.addmm_
            matrix = add(columns.basis * columns.change, columns.basis.T @ matrix)
        return matrix.view(gradient.shape)


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def refresh(sides: Iterable[Side]) -> None:
    """Turn each basis to its sketch's singular vectors. Those of one shape go in one batch."""
    alike = defaultdict(list)
    for side in sides:
        alike[side.basis.shape, side.basis.device].append(side)
    for (_, device), batch in alike.items():
        place = "cpu" if device.type == "mps" else device  # which has no float64
        sketch = torch.stack([side.sketch for side in batch]).to(place).double()
        size = sketch.norm(dim=(1, 2), keepdim=True)
        sketch /= size.clamp(min=1e-300)
        sketch += _KEPT * torch.stack([side.basis for side in batch]).to(place)
        squares, turn = torch.linalg.eigh(sketch.mT @ sketch)
        variances = squares.clamp(min=(_KEPT / 10) ** 2).sqrt()  # [sides, rank], rising
        floor = torch.maximum(variances[:, :1], _FAINTEST * variances[:, -1:])
        changes = (floor / variances).clamp(max=1).sqrt() - 1
        sketch = sketch @ turn
        parts = zip(batch, sketch / variances[:, None], sketch * size, changes, strict=True)
        for side, basis, turned, change in parts:
            side.basis.copy_(basis)
            side.sketch.copy_(turned)
            side.change.copy_(change)
