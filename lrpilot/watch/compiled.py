"""A step that is compiled, or captured in a CUDA graph, keeps the floats that it first saw."""

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from lrpilot.watch.traits import Group


def compiles_itself(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torchao.")


def use_tensors(optimizer: Optimizer) -> None:
    """For the rate and the momentum, where the optimizer is known to take them."""
    stock = type(optimizer).step.__module__.startswith("torch.optim")
    for group in optimizer.param_groups if stock or compiles_itself(optimizer) else ():
        if group.get("foreach") and not group.get("capturable", True):
            continue  # it would refuse them in an eager step
        group["lr"] = _as_tensor(group["lr"])
        takes_betas = isinstance(optimizer, Adam) or compiles_itself(optimizer)
        if takes_betas and "initial_momentum" in group and not group.get("fused"):
            group["betas"] = tuple(map(_as_tensor, group["betas"]))


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def compiled_step_sees(value: object, group: Group) -> bool:
    """A fused step is left as it is by the compiler."""
    return isinstance(value, Tensor) or bool(group.get("fused"))


def replays_see(value: object, group: Group) -> bool:
    """Whether a graph reads this setting of a group anew at each replay."""
    return isinstance(value, Tensor) and all(value.is_cpu == p.is_cpu for p in group["params"][:1])
