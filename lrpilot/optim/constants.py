"""Steps for weights that are no layer: a temperature, a rate of cooling, a mean in raw units.

A rate that suits the matrices says nothing of how far such a number must travel. So each has a
stride of its own, which lengthens while its gradient keeps its sign and shortens in noise.
"""

from typing import Any

import torch
from torch import Tensor

from lrpilot.optim.shards import local_part

_MOST_NUMBERS = 16  # a longer vector in a network is a layer's gain or bias
_STEADY = 0.4  # the momentum over the gradient's size; noise gives 0.2, and one sign gives 1
_PACE = 0.2
_LEAST = 0.01  # of a typical weight


def is_constant(name: str, vector: Tensor) -> bool:
    of_layer = name.rpartition(".")[2].startswith(("weight", "bias"))
    return vector.numel() <= _MOST_NUMBERS and not of_layer


def first_state(weight: Tensor, typical: float) -> dict[str, Tensor]:
    size = torch.where(weight == 0, typical, weight.abs().clamp(min=_LEAST * typical))
    return {"first_size": size, "stride": size.clone()}


def adapt(weight: Tensor, state: dict[str, Any], typical: float) -> None:
    """After a step. `weight` is this rank's part."""
    first, stride, mean, square = (
        local_part(state[key]) for key in ("first_size", "stride", "exp_avg", "exp_avg_sq")
    )
    steadiness = (mean.abs() / square.sqrt()).nan_to_num_(_STEADY).clamp_(max=1)
    stride.mul_((_PACE * (steadiness - _STEADY)).exp_())
    stride.clamp_(first.clamp(max=typical), torch.maximum(first, weight.abs()).clamp_(min=typical))
