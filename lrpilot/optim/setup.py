"""What Pilot's step makes for a weight at its first gradient: its state and its whitener."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.optim import budget, origin
from lrpilot.optim.whitening import Whitener

_MOST_NUMBERS = 16  # in a scalar parameter; a longer vector in a network is a layer's gain or bias
_LEAST_SIZE = 0.01  # of a scalar parameter, over that of a typical weight


class Entry(NamedTuple):
    position: int
    group: dict[str, Any]
    weight: Any


@dataclass
class Run:
    """The part of the optimizer's state that is alike on all ranks. Keys are weights' positions."""

    trained: bool = False  # whether any first weights came from an earlier training
    typical: float = 0.0  # the size of a first weight
    steps: int = 0
    usual_norm: Tensor | None = None  # of the gradient
    uses: dict[str, float] = field(default_factory=dict)  # see `UseCounter`
    whiteners: dict[int, Whitener] = field(default_factory=dict)
    decayed: list[int] = field(default_factory=list)  # the matrices of layers
    constrained: list[int] = field(default_factory=list)  # see `find_constraints`
    statistics: Tensor | None = None  # see `_repair_statistics`
    nan_stage: int = 0  # the stage of `_diagnose_nan`, or 0


def is_matrix(group: dict[str, Any], weight: Tensor) -> bool:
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


def names_of(model: nn.Module) -> dict[int, str]:
    return {id(weight): name for name, weight in model.named_parameters()}


def first_states(run: Run, fresh: list[Entry], model: nn.Module) -> dict[Tensor, dict[str, Tensor]]:
    """The "average" is the moving average of a weight's steps.

    A *scalar parameter*, such as a temperature or a mean in raw units, also gets a step size of
    its own, stored as "stride". The matrices' rate says nothing of how far it must travel.
    """
    names, states = names_of(model), {}
    has_layers = any(weight.dim() > 1 for weight in model.parameters())
    trained = origin.looks_trained([entry.weight for entry in fresh])
    run.trained |= trained
    for _, group, weight in fresh:
        check(weight)
        state = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq", "average")}
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        of_layer = names.get(id(weight), "").rpartition(".")[2].startswith(("weight", "bias"))
        if is_matrix(group, weight):
            state |= {"start": weight.detach().bfloat16().clone()} if trained else {}
        elif not has_layers or (weight.numel() <= _MOST_NUMBERS and not of_layer):
            size = weight.abs().clamp(min=_LEAST_SIZE * run.typical)
            state["first_size"] = torch.where(weight == 0, run.typical, size)
            state["stride"] = state["first_size"].clone()
        states[weight] = state
    return states


def decayed(entries: list[Entry], model: nn.Module) -> list[int]:
    """Only layers decay. A plain parameter may hold positions or colours, where 0 means nothing."""
    names = names_of(model)
    return [
        i for i, group, w in entries if is_matrix(group, w) and "weight" in names.get(id(w), "")
    ]


def plan_whitening(run: Run, new: list[Entry], model: nn.Module, tables: Collection[str]) -> None:
    """Give each of these weights a whitener, which may have nothing to do."""
    names, layers = names_of(model), dict(model.named_modules())

    def shape(group: dict[str, Any], weight: Any) -> budget.Matrix:
        if not is_matrix(group, weight):
            return budget.Matrix(1, 1, 0, False)
        layer = (name := names.get(id(weight), "*.")).rpartition(".")[0]
        uses, table = run.uses.get(layer, run.uses["*"]), name in tables
        output = group.get("role") == "output"
        return budget.as_matrix(weight, layers.get(layer), uses, table, output)

    matrices = [shape(group, weight) for _, group, weight in new]
    # With the two moments, the average and any start, the state is at most twice AdamW's.
    room = sum(entry.weight.numel() for entry in new) * (0.49 if run.trained else 0.99)
    chosen = budget.choose_ranks(matrices, room)
    for (i, _, weight), matrix, ranks in zip(new, matrices, chosen, strict=True):
        run.whiteners[i] = Whitener.blank(weight, matrix.height, ranks)
