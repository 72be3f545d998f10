"""Reads coordinates of a sharded tensor (FSDP2, tensor parallelism) without gathering it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lrpilot.optim.shards import is_sharded


def coordinates(index: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """`torch.unravel_index`, without its copy from the host, which a CUDA graph forbids."""
    found = []
    for size in reversed(shape):
        found.append(index % size)
        index = index // size
    return tuple(reversed(found))


def read_shard(tensor: Any, index: Tensor) -> Tensor:
    """The values at flat indices of the whole tensor, with 0 where another rank holds them."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local = tensor.to_local()
    if not local.numel():
        return local.new_zeros(len(index))
    _, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    held, inside = torch.ones_like(index, dtype=torch.bool), []
    for at, offset, size in zip(
        coordinates(index, tensor.shape), offsets, local.shape, strict=True
    ):
        held &= (offset <= at) & (at < offset + size)
        inside.append((at - offset).clamp(0, size - 1))
    return torch.where(held, local[tuple(inside)], 0)


def join_shards(sample: Tensor, tensors: Sequence[Any]) -> Tensor:
    """Add up the ranks' parts of a [..., tensors, coordinates] sample. All ranks must call it."""
    rows_by_group: dict[tuple[Any, str], list[int]] = {}
    for row, tensor in enumerate(tensors):
        for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
            if not placement.is_replicate():
                mesh = tensor.device_mesh
                rows_by_group.setdefault((mesh.get_group(dim), mesh.device_type), []).append(row)
    for (group, device), rows in rows_by_group.items():
        part = sample[..., rows, :].to(device).contiguous()
        dist.all_reduce(part, group=group)
        sample[..., rows, :] = part.to(sample.device)
    return sample
