"""PyTorch's own Adam and RMSprop, on state that all workers share."""

from typing import Any, Self

import torch
from torch.optim import Optimizer


class _SharedState(Optimizer):
    """Makes the state up front, step counts included, and never replaces its tensors."""

    def _buffers(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        params, names = group["params"], self._buffers(group)
        # One block for all of it: every shared storage costs each process a file descriptor.
        sizes = [p.numel() for p in params for _ in names]
        blocks = iter(params[0].new_zeros(sum(sizes)).share_memory_().split(sizes))
        steps = torch.zeros(len(params)).share_memory_()
        for p, step in zip(params, steps, strict=True):
            self.state[p] = {"step": step, **{name: next(blocks).view_as(p) for name in names}}

    def share_memory(self) -> Self:
        """The state is shared from the start."""
        return self

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = {p: dict(state) for p, state in self.state.items()}
        super().load_state_dict(state_dict)
        for p, tensors in shared.items():
            for name, tensor in tensors.items():
                tensor.copy_(self.state[p].get(name, 0))
            self.state[p] = tensors


class SharedAdam(_SharedState, torch.optim.Adam):
    def _buffers(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]


class SharedRMSprop(_SharedState, torch.optim.RMSprop):
    def _buffers(self, group: dict[str, Any]) -> list[str]:
        momentum = ["momentum_buffer"] * (group["momentum"] > 0)
        return ["square_avg", *momentum] + ["grad_avg"] * group["centered"]
