"""The optimizer's state, to and from a file.

torch.distributed.checkpoint loads only into the keys that a new optimizer has, and takes nested
containers apart. So each weight has the same few keys in every run, and all the rest is one tensor
of bytes, in `param_groups[0]["pilot"][0]["bytes"]`.
"""

import io
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lrpilot.errors import UserError
from lrpilot.optim.shards import is_sharded, local_part
from lrpilot.optim.whitening import Side, Whitener

FORMAT = 2
States = dict[Any, dict[str, Tensor]]  # by the weight's position


@dataclass
class Run:
    """What is alike on all ranks."""

    trained: bool  # whether the first weights came from an earlier training
    typical: float  # the size of a first weight
    steps: int = 0
    usual_norm: Tensor | None = None
    uses: dict[str, float] = field(default_factory=dict)  # see `UseCounter`
    whiteners: dict[int, Whitener] = field(default_factory=dict)  # by the weight's position
    statistics: list[Tensor] = field(default_factory=list)  # see `norm_statistics`
    constrained: list[int] = field(default_factory=list)  # see `find_constraints`
    on_trial: bool = False  # see `WhitenedAdamW.try_going_back`


def run_from(saved: dict[str, Any], weights: list[Tensor]) -> Run:
    """From `dataclasses.asdict`."""
    run = Run(**saved | {"whiteners": {}})
    for i, old in saved["whiteners"].items():
        place = local_part(weights[i]).device
        sides = [
            side and Side(**{key: part.to(place, copy=True) for key, part in side.items()})
            for side in old["sides"]
        ]
        run.whiteners[i] = Whitener(old["height"], sides, old["age"])
    return run


def taken_apart(states: States) -> tuple[States, States]:
    """What every run has, and the rest. Shards cannot be part of the rest."""
    usual, rest = {}, {}
    for i, state in states.items():
        if state and is_sharded(state["average"]):
            usual[i] = {"start": state["average"].bfloat16().clone()} | state
        else:
            usual[i] = {key: part for key, part in state.items() if key != "start"}
            rest[i] = {"start": state["start"]} if "start" in state else {}
    return usual, rest


def own_state_from(saved: dict[str, Any], weight: Tensor) -> dict[str, Tensor]:
    """Copies, laid out as the weight is: a fused step takes no notice of strides."""
    if saved["average"].shape != weight.shape:
        raise UserError(
            f"The saved Pilot has a weight of shape {list(saved['average'].shape)} where this one "
            f"has {list(weight.shape)}. Build it on the same model, with the same roles."
        )
    state = {"step": saved["step"].to(weight.device, torch.float32, copy=True)}
    for key in saved.keys() - {"step", "best"}:
        dtype = torch.bfloat16 if key == "start" else weight.dtype
        state[key] = torch.empty_like(weight, dtype=dtype).copy_(saved[key])
    return state


def packed(shared: dict[str, Any], device: torch.device | str) -> tuple[dict[str, Tensor]]:
    torch.save(shared | {"format": FORMAT}, buffer := io.BytesIO())
    return ({"bytes": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(device, copy=True)},)


def unpacked(stored: Any, stepped: bool) -> dict[str, Any]:
    """`stepped` says whether the weights' states have taken a step.

    Format 1 was a nested dict in the place of the bytes. A load with `full_state_dict=True` mixes
    it with the new optimizer's bytes, and `broadcast_from_rank0` gives it to that rank alone.
    """
    shared = dict(stored[0])
    mixed = "bytes" in shared and "steering" in shared
    if "steering" not in shared:
        content = io.BytesIO(shared["bytes"].cpu().numpy().tobytes())
        shared = torch.load(content, map_location="cpu", weights_only=True)
        mixed = stepped and not (shared["run"] or {}).get("steps")
    if mixed and stepped and dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(box := [tree_map_only(Tensor, Tensor.cpu, shared)])
        (shared,) = box
    if shared.get("format", 1) > FORMAT:
        raise UserError(f"Pilot's state has the newer format {shared['format']}. Upgrade lrpilot.")
    return shared
