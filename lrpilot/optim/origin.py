"""What the first weights and gradients say about a model."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrpilot.optim.shards import local_part, shards_of, whole

_LOOKED_AT, _ROUNDS, _MOST_ROWS = 12, 12, 2048
_USUAL_SIZE = 0.1
_ROUNDING = 0.1  # of a sum of bfloat16 numbers, with room to spare


def learning(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    """The others may be an unused network, or the packed bits of a quantised one."""
    weights = [weight for group in groups for weight in group["params"]]
    with_gradient = [weight for weight in weights if weight.grad is not None]
    return with_gradient or [weight for weight in weights if weight.requires_grad]


def _sample(weights: Iterable[Tensor]) -> list[Tensor]:
    filled = (weight for weight in weights if not is_lazy(weight))
    matrices = [w.detach() for w in filled if w.dim() > 1 and w.is_floating_point() and w.numel()]
    return matrices[:: -(-len(matrices) // _LOOKED_AT) or 1]


def _has_structure(weight: Any) -> bool:
    """Whether a direction stands out from those of independent random numbers of this size."""
    if (shards := shards_of(weight)) and not shards.by_rows:
        weight, shards = whole(weight), None  # FSDP2's shards are rows, and need not be gathered
    matrix = local_part(weight)[:_MOST_ROWS].flatten(1).float()

    def total(part: Tensor) -> Tensor:
        return shards.total(part) if shards else part

    shape = int(total(matrix.new_full((), len(matrix)))), matrix.shape[1]
    edge = (total(matrix.square().sum()) / math.prod(shape)).sqrt() * sum(n**0.5 for n in shape)
    vector = total(matrix[matrix.norm(dim=1).argsort()[-1:]].sum(dim=0))
    for _ in range(_ROUNDS):
        vector = torch.nn.functional.normalize(total(matrix @ vector @ matrix), dim=0)
    return bool(total((matrix @ vector).square().sum()).sqrt() > (1.05 + 2 / min(shape)) * edge)


def looks_trained(weights: Iterable[Tensor]) -> bool:
    """Training leaves strong directions in a matrix, and so do some initialisations by hand."""
    return any(map(_has_structure, _sample(weights)))


def feeds_softmax(weight: Any) -> bool:
    """A softmax ignores a shift of all its inputs, so the rows of this gradient sum to zero."""
    if weight.grad.is_sparse:
        return False
    left, size = (whole(x) for x in (weight.grad.sum(0), weight.grad.norm()))
    return bool(left.norm() < _ROUNDING * size)


def typical_size(weights: Iterable[Tensor], tables: Iterable[Tensor] = ()) -> float:
    """Of the numbers in the matrices. `tables` often start at a tiny part of their final size."""
    sizes = [_size(matrix) for matrix in _sample(weights)]
    sizes += [max(_size(table), _USUAL_SIZE) for table in _sample(tables)]
    return statistics.median([size for size in sizes if size] or [_USUAL_SIZE])


def _size(matrix: Tensor) -> float:
    return float(whole(matrix)[:_MOST_ROWS].flatten(1).float().square().mean().sqrt())
