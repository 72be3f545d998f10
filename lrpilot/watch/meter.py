"""Measures the steps of somebody else's optimizer, and shortens SGD's before they are taken."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.control.guards import STEP_MEMORY, Limits
from lrpilot.optim.shards import local_part, total_norm


def sgd_share(drop: Tensor, length: Tensor, most_drop: Any, most_length: Any) -> Tensor:
    """The factor that brings a step within its limits. One that is not finite is left alone."""
    excess = torch.maximum(drop / most_drop, length / most_length)
    return excess.nan_to_num(1.0, 1.0).clamp(min=1).reciprocal()


@torch.no_grad()
def shorten_sgd(optimizer: Optimizer, limits: Limits) -> Tensor | None:
    """Scales the gradients, as clipping does. Returns the drop that the whole step would have."""
    tensors, rows = defaultdict(list), []
    for group in optimizer.param_groups:
        gradients = [w.grad for w in group["params"] if w.grad is not None]
        gradients = [g._values() if g.is_sparse else g for g in gradients]
        for gradient in gradients:
            tensors[gradient.device].append(local_part(gradient))
        if gradients:
            norm = total_norm(gradients)
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                norm = norm / scale.to(norm.device)  # a fused optimizer has yet to unscale them
            length = group["lr"] * norm
            rows.append(torch.stack([length * norm, length.square()]))
    if not rows:
        return None
    drop, squared = torch.stack([row.to(rows[0].device) for row in rows]).sum(dim=0)
    share = sgd_share(drop, squared.sqrt(), *limits)
    for device, some in tensors.items():
        torch._foreach_mul_(some, share.to(device))
    return drop


class SampledSteps:
    """Estimates from the sample of the weights. Tensors are [..., layers, coordinates]."""

    def __init__(self) -> None:
        self.average: Tensor | None = None  # of the steps
        self._counts: Tensor | None = None

    def products(self, before: Tensor, after: Tensor, gradient: Tensor) -> Tensor:
        """[..., 2, layers]: each layer's share of the drop and of the slope, in the sample."""
        step = (after - before).nan_to_num_(0.0, 0.0, 0.0)
        if self.average is None or self.average.shape != step.shape:
            self.average, self._counts = torch.zeros_like(step), None
        self.average = self.average.to(step.device)
        products = (torch.stack([-step, self.average], dim=-3) * gradient.unsqueeze(-3)).sum(-1)
        self.average.lerp_(step, 1 / STEP_MEMORY)
        return products

    def whole(self, products: Tensor, weights_per_sample: np.ndarray) -> Tensor:
        """[..., 2]: the drop and the slope of all the matrices."""
        if self._counts is None or self._counts.device != products.device:
            self._counts = torch.tensor(weights_per_sample, dtype=torch.float32, device="cpu")
            self._counts = self._counts.to(products.device, non_blocking=True)
        return (products[..., : len(self._counts)] * self._counts).sum(-1)
