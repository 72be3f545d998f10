"""Between a sharded tensor (FSDP2, tensor parallelism), this rank's part of it, and the whole."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and no such tensor exists until somebody has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def part_for(weight: Any, values: Tensor) -> Tensor:
    """Of whole values, those that this rank holds of `weight`, laid out in memory as it is."""
    if is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = weight.device_mesh, weight.placements
        values = distribute_tensor(values, mesh, placements, src_data_rank=None).to_local()
    weight = local_part(weight)
    if (values.stride(), values.dtype) == (weight.stride(), weight.dtype):
        return values
    return weight.new_empty_strided(weight.shape, weight.stride()).copy_(values)
