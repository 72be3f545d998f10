"""Between a sharded tensor (FSDP2, tensor parallelism), this rank's part of it, and the whole."""

import sys
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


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
    """Of whole values, those that this rank holds of `weight`."""
    if not is_sharded(weight):
        return values
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = weight.device_mesh, weight.placements
    return distribute_tensor(values, mesh, placements, src_data_rank=None).to_local()


def total_norm(gradients: list[Any]) -> Tensor:
    meshes = defaultdict(list)
    for gradient in gradients:
        meshes[gradient.device_mesh if is_sharded(gradient) else None].append(gradient)
    norms = [whole(nn.utils.get_total_norm(some)).float() for some in meshes.values()]
    return norms[0] if len(norms) == 1 else torch.stack(norms).norm()


def sum_over_shards(rows: list[Tensor], weights: list[Any]) -> Tensor:
    """Of a row for this rank's part of each weight. All ranks must call it."""
    layouts = defaultdict(list)
    for row, weight in zip(rows, weights, strict=True):
        layouts[(weight.device_mesh, weight.placements) if is_sharded(weight) else None].append(row)
    totals = []
    for layout, some in layouts.items():
        total = torch.stack([row.to(some[0].device) for row in some]).sum(dim=0)
        for dim, placement in enumerate(layout[1] if layout else ()):
            if layout and not placement.is_replicate():
                total = total.to(layout[0].device_type)
                dist.all_reduce(total, group=layout[0].get_group(dim))
        totals.append(total.to(rows[0].device))
    return sum(totals[1:], totals[0])
