"""Finds out whether other ranks steer the same weights, without waiting on a rank that does not.

A collective would hang where a rank has no scheduler, so ranks meet in the process group's store.
"""

import hashlib
import time
import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrpilot.optim.shards import is_sharded, local_part
from lrpilot.optim.step import WhitenedAdamW
from lrpilot.watch.nesting import innermost

_PATIENCE, _DDP_PATIENCE = 10.0, 600.0  # seconds, for a rank whose scheduler has yet to step
_VALUES = 256  # of each tensor, in a fingerprint


def store_of(group: Any) -> Any:
    whole: Any = group or dist.group.WORLD
    return dist.PrefixStore("lrpilot", whole.get_group_store())


def _tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in innermost(optimizer).param_groups for tensor in group["params"]]


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def layout_of(optimizer: Optimizer) -> str:
    return digest([None if is_lazy(tensor) else tensor.shape for tensor in _tensors(optimizer)])


def is_split(optimizer: Optimizer) -> bool:
    """Whether FSDP gives each rank its own part of the weights."""
    return any(is_sharded(t) or hasattr(t, "_fsdp_flattened") for t in _tensors(optimizer))


def is_deepspeed(module: Any) -> bool:
    return type(module).__name__ == "DeepSpeedEngine"


def places_in(model: Any, optimizer: Optimizer) -> list[str]:
    held = set(map(id, _tensors(optimizer)))
    return [name for name, tensor in model.named_parameters() if id(tensor) in held]


def name_of(optimizer: Optimizer, model: Any) -> str:
    """The same on ranks that share the weights: by their place in a DDP model, or their values."""
    if model is not None and (places := places_in(model, optimizer)):
        return digest([places, layout_of(optimizer)])
    tensors = [tensor for tensor in _tensors(optimizer) if not is_lazy(tensor)]
    if isinstance(optimizer, WhitenedAdamW):  # it asks before its first step has moved the weights
        tensors += [tensor.grad.to_dense() for tensor in tensors if tensor.grad is not None]
    flat = (local_part(tensor.detach()).flatten() for tensor in tensors)
    values = [each[:: max(1, len(each) // _VALUES)].tolist() for each in flat]
    # Runs of a sweep may start alike, and one faint step does not tell their settings apart.
    settings = [
        sorted((key, value) for key, value in group.items() if isinstance(value, float | int))
        for group in optimizer.param_groups
    ]
    return digest([values, settings])


def announce(layout: str) -> None:
    """Before the first backward pass, so that ranks that average gradients are sure to see it."""
    store_of(None).add(f"expected/{layout}", 1)


def group_that_shares(
    optimizer: Optimizer, wrapper: Any, layout: str | None, length: int | None
) -> Any:
    """The process group whose ranks all steer these weights, or False. Call it after a step.

    `wrapper` is a DDP model or DeepSpeed's engine, if one has run. `layout` is what was announced.
    Without it, no rank is known to be absent.
    """
    if is_split(optimizer) or is_deepspeed(wrapper):
        _withdraw(layout)
        return dist.group.WORLD
    name = name_of(optimizer, wrapper)
    group = wrapper.process_group if wrapper is not None and places_in(wrapper, optimizer) else None
    verdict = _meet(name if group else f"{name}/{length}", group, layout)
    if verdict == b"late":
        warnings.warn(
            "PilotLR steers this rank alone, since another has built a scheduler but not stepped "
            "it. If the ranks train one model, pass process_group=torch.distributed.group.WORLD. "
            "If not, pass process_group=False.",
            stacklevel=2,
        )
    return (group or dist.group.WORLD) if verdict == b"shared" else False


def _withdraw(layout: str | None) -> None:
    if layout is not None:
        store_of(None).add(f"expected/{layout}", -1)


def _meet(name: str, group: Any, layout: str | None) -> bytes:
    """The first rank to reach a verdict decides for all that have come, and closes the round."""
    store, size = store_of(group), dist.get_world_size(group)
    number = store.add(f"round/{name}", 0)
    meeting = f"meeting/{name}/{number}"
    store.add(meeting, 1)
    _withdraw(layout)
    deadline = time.monotonic() + (_DDP_PATIENCE if group else _PATIENCE)
    while True:
        # In this order: a rank arrives before it stops being expected.
        expected = layout is None or store_of(None).add(f"expected/{layout}", 0)
        complete = store.add(meeting, 0) == size
        if complete or not expected or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    mine = "shared" if complete else "late" if expected and layout else "alone"
    verdict = store.compare_set(f"{meeting}/verdict", "", mine)
    store.compare_set(f"round/{name}", str(number), str(number + 1))
    return verdict
