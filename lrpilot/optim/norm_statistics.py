"""A batch with a NaN leaves it in batch norm's statistics for good, though its step is skipped."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def repaired(model: nn.Module, last_finite: list[Tensor]) -> list[Tensor]:
    """Fills what is not finite from an earlier result, and returns a copy. It never waits."""
    names = ("running_mean", "running_var")
    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(names)]
    if not buffers:
        return []
    now = torch.cat([buffer.flatten().to(buffers[0].device, torch.float32) for buffer in buffers])
    fits = last_finite and last_finite[0].shape == now.shape
    now = now.where(now.isfinite(), last_finite[0].to(now.device) if fits else 1.0)
    parts = now.split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(parts, buffers, strict=True)])
    return [now]
