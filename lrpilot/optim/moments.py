"""A weight's own state, and the step that Adam and the weight decay propose for it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.optim.shards import local_part

Group = dict[str, Any]
State = dict[str, Any]

_MOST_DECAY = 0.5  # of a matrix's mean step


def is_matrix(group: Group, weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.numel() > 0 and group.get("role") not in VECTOR_ROLES


def is_fixed(group: Group, setting: str) -> bool:
    """Whether the user has chosen it, so that it is not steered."""
    return setting in group.get("fixed", "")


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
    """The "average" is the moving average of the weight's steps."""
    check(weight)
    state = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq", "average")}
    state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
    return state | ({"start": weight.detach().bfloat16().clone()} if keeps_start else {})


def forget(state: State) -> None:
    for key in ("step", "exp_avg", "exp_avg_sq", "average"):
        state[key].zero_()


def adam_steps(
    group: Group, directions: list[Tensor], states: list[State], factor: Tensor, typical: float
) -> list[Tensor]:
    """`directions` are this rank's parts. A `factor` of 0 gives no step and keeps the moments."""
    steps = [torch.zeros_like(direction) for direction in directions]
    means, squares = ([local_part(s[key]) for s in states] for key in ("exp_avg", "exp_avg_sq"))
    adamw(
        steps,
        directions,
        means,
        squares,
        [],
        [state["step"] for state in states],
        fused=True,
        grad_scale=factor.reciprocal(),
        found_inf=(factor == 0).float(),
        amsgrad=False,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        lr=float(group["lr"]),
        weight_decay=0.0,
        eps=group["eps"],
        maximize=False,
    )
    for step, state in zip(steps, states, strict=True):
        if "stride" in state:
            step.mul_(local_part(state["stride"])).div_(typical)
    return steps


def add_decay(step: Tensor, weight: Tensor, state: State, shrink: float) -> None:
    """Pilot's own decay, toward the start of a pretrained weight and otherwise toward zero.

    It moves no weight by more than half of a typical step. So it shrinks what the gradient's noise
    leaves in doubt, and cannot hold a weight against a steady gradient.
    """
    pull = (local_part(state["start"]) - weight if "start" in state else -weight).mul_(shrink)
    most = _MOST_DECAY * step.abs().mean()
    step.add_(pull.clamp_(-most, most))
