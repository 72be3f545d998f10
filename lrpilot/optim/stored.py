"""The optimizer's state, to and from a file. The fields of `Run` are part of the format."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lrpilot.errors import UserError
from lrpilot.optim.keeping import Keeper
from lrpilot.optim.shards import is_sharded, local_part
from lrpilot.optim.whitening import Side, Whitener

States = dict[int, dict[str, Tensor]]  # by the weight's position

_OPTIONAL = ("start", "best")


@dataclass
class Run:
    """What is alike on all ranks."""

    trained: bool  # whether the first weights came from an earlier training
    typical: float  # the size of a first weight
    steps: int = 0
    usual_norm: Tensor | None = None
    uses: dict[str, float] = field(default_factory=dict)  # see `UseCounter`
    whiteners: dict[int, Whitener] = field(default_factory=dict)  # by the weight's position
    statistics: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # copies of norms' ones
    keeper: Keeper = field(default_factory=Keeper)


def run_from(saved: dict[str, Any], weights: list[Tensor], has_best: bool) -> Run:
    """From `dataclasses.asdict`. torch.distributed.checkpoint leaves sharded best weights out."""
    run = Run(**tree_map_only(Tensor, torch.clone, saved))
    run.keeper = Keeper(**saved["keeper"] | ({} if has_best else {"best_loss": math.inf}))
    for i, old in saved["whiteners"].items():
        place = local_part(weights[i]).device
        sides = [
            side and Side(**{key: part.to(place, copy=True) for key, part in side.items()})
            for side in old["sides"]
        ]
        run.whiteners[i] = Whitener(old["height"], sides, old["age"])
    return run


def taken_apart(states: States) -> tuple[States, States]:
    """What every run has, and the rest.

    torch.distributed.checkpoint loads only the keys that a new optimizer has too, and that one's
    first weights may be other ones. The rest is saved as one value, which shards cannot be.
    """
    usual, rest = {}, {}
    for i, state in states.items():
        if state and is_sharded(state["average"]):
            usual[i] = {"start": state["average"].bfloat16().clone()} | state
        else:
            usual[i] = {key: part for key, part in state.items() if key not in _OPTIONAL}
            rest[i] = {key: state[key].cpu() for key in _OPTIONAL if key in state}
    return usual, rest


def own_state_from(saved: dict[str, Any], weight: Tensor, keeps_start: bool) -> dict[str, Tensor]:
    """Copies, laid out as the weight is: a fused step takes no notice of strides."""
    if saved["average"].shape != weight.shape:
        raise UserError(
            f"The saved Pilot has a weight of shape {list(saved['average'].shape)} where this one "
            f"has {list(weight.shape)}. Build it on the same model, with the same roles."
        )
    state = {"step": saved["step"].to(weight.device, torch.float32, copy=True)}
    for key in saved.keys() - {"step"} - (set() if keeps_start else {"start"}):
        dtype = torch.bfloat16 if key == "start" else weight.dtype
        place = None if key != "best" or is_sharded(weight) else "cpu"
        state[key] = torch.empty_like(weight, dtype=dtype, device=place).copy_(saved[key])
    return state
