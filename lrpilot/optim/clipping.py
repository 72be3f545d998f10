"""Cuts a spike in the gradient, which would swell the moments. It never waits for a GPU."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from lrpilot.optim.shards import is_sharded, whole

_SPIKE, _MEMORY = 4.0, 0.9  # the most times the usual norm, and how slowly that moves


def total_norm(gradients: list[Any]) -> Tensor:
    meshes = defaultdict(list)
    for gradient in gradients:
        meshes[gradient.device_mesh if is_sharded(gradient) else None].append(gradient)
    norms = [whole(nn.utils.get_total_norm(some)).float() for some in meshes.values()]
    return norms[0] if len(norms) == 1 else torch.stack(norms).norm()


def clipping(gradients: list[Tensor], usual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The factor on the gradients, which is 0 unless all are finite, and the new usual norm."""
    norm = total_norm(gradients)
    usual = norm.new_zeros(()) if usual is None else usual.to(norm)
    allowed = torch.where(usual > 0, torch.minimum(norm, _SPIKE * usual), norm)
    lasting = torch.where(usual > 0, allowed.lerp(usual, _MEMORY), allowed)
    finite = norm.isfinite()
    factor = torch.where(finite, (allowed / norm).nan_to_num(1.0), 0.0)
    return factor, torch.where(finite & (norm > 0), lasting, usual)
