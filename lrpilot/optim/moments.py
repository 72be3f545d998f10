"""A weight's own state, and its step: the decay, and then Adam's."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.optim import constants
from lrpilot.optim.shards import local_part

Group = dict[str, Any]
State = dict[str, Any]

_MOST_SHRINK = 0.2  # in one step


def is_matrix(group: Group, weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.numel() > 0 and group.get("role") not in VECTOR_ROLES


def check(weight: Tensor) -> None:
    if weight.is_meta:
        raise UserError("A weight is on the meta device. Fill the model first, then build Pilot.")
    if weight.requires_grad and weight.dtype == torch.float16:
        raise UserError(
            "Pilot cannot train float16 weights, whose moments would underflow. Keep the weights "
            "in float32 under torch.autocast, or in bfloat16."
        )
    if weight.requires_grad and weight.is_complex():
        raise UserError(
            "Pilot cannot train complex weights. Store them by torch.view_as_real, or use PilotLR "
            "with AdamW."
        )


def first_state(weight: Tensor, keeps_start: bool) -> State:
    check(weight)
    state = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
    state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
    state["average"] = weight.detach().clone()
    return state | ({"start": weight.detach().bfloat16().clone()} if keeps_start else {})


def forget(state: State) -> None:
    for key in ("step", "exp_avg", "exp_avg_sq"):
        state[key].zero_()


def step(
    group: Group,
    entries: list[tuple[Tensor, Tensor, State]],
    factor: Tensor,
    typical: float,
) -> None:
    """Entries are this rank's part of a weight and of its direction. A `factor` of 0 skips Adam."""
    rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    weights, directions, states = map(list, zip(*entries, strict=True))
    shrink = min(rate * group["weight_decay"], _MOST_SHRINK)
    for weight, _, state in entries if shrink else ():
        if "start" in state:
            weight.lerp_(local_part(state["start"]).to(weight.dtype), shrink)
        elif weight.dim() > 1:
            weight.mul_(1 - shrink)
    moved = [torch.zeros_like(w) if "stride" in state else w for w, _, state in entries]
    means, squares = ([local_part(s[key]) for s in states] for key in ("exp_avg", "exp_avg_sq"))
    adamw(
        moved,
        directions,
        means,
        squares,
        [],
        [state["step"] for state in states],
        fused=True,
        grad_scale=factor.reciprocal(),
        found_inf=(factor == 0).float(),
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=rate,
        weight_decay=0.0,
        eps=group["eps"],
        maximize=False,
    )
    for weight, change, state in zip(weights, moved, states, strict=True):
        if change is not weight:
            constants.move(weight, change, state, typical)
