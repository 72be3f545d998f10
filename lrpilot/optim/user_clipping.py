"""Measures how far the loop has scaled the gradient down between `backward()` and `step()`.

A predicted drop needs the loss's own gradient, and `clip_grad_norm_` may leave a hundredth of it.
It scales all weights alike, so a hook on the smallest one shows the factor.
"""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrpilot.optim.shards import local_part


def _calling_scaler() -> GradScaler | None:
    """The one whose `step` has called ours. PyTorch has no way to ask an optimizer for it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class ClippingMeter:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.weight = optimizer, Tensor()
        self.unclipped: Tensor | None = None
        self.backward_passes = 0  # since the last step
        self._counts = (1, 1)  # of the last two steps
        self._in_graph = False
        self._unhook: Any = tuple
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unhook": tuple}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook()

    def _watch(self) -> None:
        """Move the hook to the smallest weight that learns."""
        groups = self.optimizer.param_groups
        weights = [w for g in groups for w in g["params"] if w.requires_grad and not is_lazy(w)]
        weights = [w for w in weights if w.grad is not None] or weights
        dense = [w for w in weights if w.grad is None or w.grad.layout == torch.strided]
        self.weight = min(dense, key=lambda weight: weight.numel() or torch.inf, default=Tensor())
        self._hook()

    def _hook(self) -> None:
        me = weakref.ref(self)

        def note(weight: Any) -> None:
            if (meter := me()) is not None and getattr(weight.grad, "layout", 0) == torch.strided:
                meter.unclipped = local_part(weight.grad.detach()).clone()
                meter.backward_passes += 1
                meter._in_graph |= weight.is_cuda and torch.cuda.is_current_stream_capturing()

        self._unhook()
        if self.weight.requires_grad and self.weight.is_leaf:
            handle = self.weight.register_post_accumulate_grad_hook(note)
            self._unhook = weakref.finalize(self, handle.remove)

    @property
    def accumulation(self) -> int:
        """Backward passes in a step. One that `GradScaler` skipped adds its own to the next."""
        return min(self._counts)

    def take(self) -> Tensor | None:
        """Within `step`: two numbers whose ratio, once each is summed over the ranks, is the factor.

        DDP averages the gradient after the hook has run, and FSDP2 shards it. The sums suit both.
        """
        before, after = self.unclipped, self.weight.grad
        self.unclipped = before if self._in_graph else None
        self._counts, self.backward_passes = (self._counts[1], self.backward_passes or 1), 0
        if before is None or after is None:
            self._watch()
            return None
        pair = torch.stack([before, local_part(after.detach()).to(before)]).reshape(2, -1).real.float()
        if (scaler := _calling_scaler()) is not None:
            pair[0] /= scaler.scale(pair.new_ones(()))
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            pair[1] /= scale.to(pair.device)  # a fused optimizer has yet to unscale it
        return (pair * pair[1]).sum(dim=1)
