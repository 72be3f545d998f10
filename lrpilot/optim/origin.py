"""What the first weights say about a model."""

import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrpilot.optim.shards import whole

_LOOKED_AT, _ROUNDS, _MOST_ROWS = 12, 12, 2048
_USUAL_SIZE = 0.1


def learning(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    """The others may be an unused network, or the packed bits of a quantised one."""
    weights = [weight for group in groups for weight in group["params"]]
    with_gradient = [weight for weight in weights if weight.grad is not None]
    return with_gradient or [weight for weight in weights if weight.requires_grad]


def _sample(weights: Iterable[Tensor]) -> list[Tensor]:
    filled = (weight for weight in weights if not is_lazy(weight))
    matrices = [w.detach() for w in filled if w.dim() > 1 and w.is_floating_point() and w.numel()]
    chosen = matrices[:: -(-len(matrices) // _LOOKED_AT) or 1]
    return [whole(matrix)[:_MOST_ROWS].flatten(1).float() for matrix in chosen]


def _has_structure(matrix: Tensor) -> bool:
    """Whether a direction stands out from those of independent random numbers of this size."""
    edge = matrix.square().mean().sqrt() * sum(side**0.5 for side in matrix.shape)
    vector = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(_ROUNDS):
        vector = torch.nn.functional.normalize(matrix @ vector @ matrix, dim=0)
    return bool((matrix @ vector).norm() > (1.05 + 2 / min(matrix.shape)) * edge)


def looks_trained(weights: Iterable[Tensor]) -> bool:
    """Training leaves strong directions in a matrix, and so do some initialisations by hand."""
    return any(map(_has_structure, _sample(weights)))


def typical_size(weights: Iterable[Tensor], tables: Iterable[Tensor] = ()) -> float:
    """Of the numbers in the matrices. `tables` often start at a tiny part of their final size."""
    sizes = [_size(matrix) for matrix in _sample(weights)]
    sizes += [max(_size(table), _USUAL_SIZE) for table in _sample(tables)]
    return statistics.median([size for size in sizes if size] or [_USUAL_SIZE])


def _size(matrix: Tensor) -> float:
    return float(matrix.square().mean().sqrt())
