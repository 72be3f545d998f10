"""What Pilot's step makes for a weight at its first gradient: its state and its whitener."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.optim import budget, origin
from lrpilot.optim.shards import local_part, shards_of, whole
from lrpilot.optim.whitening import LEAST_LENGTH, Side

SPIKE = 4.0  # a gradient is clipped to this many times its usual norm
_MOST_NUMBERS = 16  # in a scalar parameter; a longer vector in a network is a layer's gain or bias
_LEAST_SIZE = 0.01  # of a scalar parameter, over that of a typical weight
_WEIGHT = re.compile(r"weight[^.]*(\.original\d*)?$")  # its name, also under a parametrization

Whitener = list[Side | None]  # of one matrix: its left side and its right


class Entry(NamedTuple):
    position: int
    group: dict[str, Any]
    weight: Any


@dataclass
class Run:
    """The part of the optimizer's state that is not in `state`. Keys are weights' positions."""

    pretrained: bool = False  # whether any first weights came from an earlier training
    typical: float = 0.0  # the typical size of a weight at the start
    steps: int = 0
    most_norm: Tensor | None = None  # of a gradient: see SPIKE
    uses: dict[str, float] = field(default_factory=dict)  # the vectors that each layer gets a step
    whiteners: dict[int, Whitener] = field(default_factory=dict)
    decayed: list[int] = field(default_factory=list)  # the matrices of layers
    constrained: list[int] = field(default_factory=list)  # those that the loop masks or clamps
    statistics: Tensor | None = None  # see `_repair_statistics`
    nan_stage: int = 0  # the stage of `diagnose_nan`, or 0
    age: int = 0  # steps since the newest whitener was made
    classifies: bool = False  # whether the model ends in a softmax
    rounding: dict[int, float] = field(default_factory=dict)  # the norm of what a "start" has lost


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
    if weight.requires_grad and not is_lazy(weight) and local_part(weight.detach()).isinf().any():
        raise UserError(
            f"Pilot cannot train infinite weights, and one of shape {list(weight.shape)} has some. "
            "Use a large number such as -1e4, or apply the mask in forward()."
        )


def names_of(model: nn.Module) -> dict[int, str]:
    return {id(weight): name for name, weight in model.named_parameters()}


def check_owner(entries: list[Entry], model: nn.Module) -> None:
    names = names_of(model)
    if any(id(e.weight) not in names or hasattr(e.weight, "_fsdp_flattened") for e in entries):
        raise UserError(
            "Pilot's weights are no longer the model's. Build Pilot after fully_shard, and "
            "after any change of layers. Under DeepSpeed or FSDP1, use PilotLR with AdamW."
        )


def _is_channels_last(weight: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim())
    return bool(
        layout and not weight.is_contiguous() and weight.is_contiguous(memory_format=layout)
    )


def zeros_for(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Laid out so that each row lies together, and as the weight is if that allows."""
    layout = torch.preserve_format if _is_channels_last(weight) else torch.contiguous_format
    return torch.zeros_like(weight, dtype=dtype, memory_format=layout)


def first_states(run: Run, fresh: list[Entry], model: nn.Module) -> dict[Tensor, dict[str, Tensor]]:
    """The "average" is the moving average of a weight's steps.

    A *scalar parameter*, such as a temperature or a mean in raw units, also gets a step size of
    its own, stored as "stride". The matrices' rate says nothing of how far it must travel.
    """
    names, states = names_of(model), {}
    has_layers = any(weight.dim() > 1 for weight in model.parameters())
    weights = [entry.weight for entry in fresh]
    if not run.steps:
        run.pretrained, run.classifies, run.typical = False, False, origin.typical_size(weights)
    trained = origin.looks_trained(weights)
    run.pretrained |= trained
    outputs = (w for _, group, w in fresh if group.get("role") == "output" and w.dim() > 1)
    run.classifies |= any(map(origin.feeds_softmax, outputs))
    for position, group, weight in fresh:
        check(weight)
        keys = [
            "exp_avg",
            "exp_avg_sq",
            "average",
            *["remainder"] * (weight.dtype == torch.bfloat16),
        ]
        state = {key: zeros_for(weight) for key in keys}
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        of_layer = names.get(id(weight), "").rpartition(".")[2].startswith(("weight", "bias"))
        if is_matrix(group, weight):
            if trained:
                state["start"] = zeros_for(weight, torch.bfloat16).copy_(weight)
                run.rounding[position] = float(whole((weight - state["start"]).norm()))
        elif not has_layers or (weight.numel() <= _MOST_NUMBERS and not of_layer):
            size = weight.abs().clamp(min=_LEAST_SIZE * run.typical)
            state["first_size"] = torch.where(weight == 0, run.typical, size)
            state["stride"] = state["first_size"].clone()
        states[weight] = state
    return states


def decayed(entries: list[Entry], model: nn.Module) -> list[int]:
    """Only layers decay. A plain parameter may hold positions or colours, where 0 means nothing."""
    names = names_of(model)
    return [i for i, g, w in entries if is_matrix(g, w) and _WEIGHT.search(names.get(id(w), ""))]


def plan_whitening(run: Run, new: list[Entry], model: nn.Module, tables: Collection[str]) -> None:
    """Give each of these weights a whitener, which may have nothing to do."""
    names, layers = names_of(model), dict(model.named_modules())

    def shape(group: dict[str, Any], weight: Any) -> budget.Matrix:
        shards = shards_of(weight)
        if is_matrix(group, weight) and (not shards or shards.by_rows):
            layer = (name := names.get(id(weight), "*.")).rpartition(".")[0]
            uses, table = run.uses.get(layer, run.uses["*"]), name in tables
            output = group.get("role") == "output"
            matrix = budget.as_matrix(weight, layers.get(layer), uses, table, output)
            if matrix.height == len(weight) or not _is_channels_last(weight):
                return matrix._replace(shards=shards.ranks if shards else 1)
        return budget.Matrix(1, 1, 0, False)

    matrices = [shape(group, weight) for _, group, weight in new]
    chosen = budget.choose_ranks(matrices, sum(e.weight.numel() for e in new), run.pretrained)
    for (i, _, weight), matrix, ranks in zip(new, matrices, chosen, strict=True):
        sizes = zip(matrix[:2], ranks, strict=True)
        run.whiteners[i] = own_part([rank and _blank(size, rank) for size, rank in sizes], weight)
    run.age = 0


@functools.lru_cache(16)
def _blank(size: int, rank: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(size, rank, generator=generator, dtype=torch.float32, device="cpu")
    basis = torch.linalg.qr(noise).Q * LEAST_LENGTH
    return [basis, torch.zeros_like(basis), basis.new_full((1, rank), LEAST_LENGTH)]


def _columns_in_memory(weight: Tensor) -> Tensor:
    columns = torch.arange(weight.shape[1:].numel(), device="cpu")
    return columns.view(weight.shape[1:]).movedim(0, -1).flatten()


def own_part(sides: list[Any], weight: Tensor) -> Whitener:
    """From the whole tensors of a left and a right side: this rank's rows, as the weight lies."""
    shards, whitener = shards_of(weight), Whitener([None, None])
    dtype = torch.promote_types(weight.dtype, torch.float32)
    for is_right, side in enumerate(sides):
        if side and (not shards or shards.by_rows):
            *tall, lengths = side
            size = len(tall[0])
            if is_right and _is_channels_last(weight):
                tall = [part[_columns_in_memory(weight)] for part in tall]
            unit = 1 if is_right else size // len(weight)
            rows = shards.rows(size, unit) if shards else slice(0, size)
            parts = [x[None].contiguous() for x in (tall[0][rows], tall[1][rows], lengths)]
            basis, sketch, lengths = (x.to(weight.device, dtype, copy=True) for x in parts)
            whitener[is_right] = Side(basis, sketch, lengths, size, rows)
    return whitener


def whole_of(whitener: Whitener, weight: Tensor) -> list[Any]:
    """The inverse of `own_part`, on the CPU. All ranks must call it."""
    shards, sides = shards_of(weight), list[Any]([None, None])
    for is_right, side in enumerate(whitener):
        if side is not None:
            tall = torch.cat(side[:2])
            tall = (
                shards.total(shards.padded(tall, side.rows, side.size)) if shards else tall
            ).cpu()
            if is_right and _is_channels_last(weight):
                tall = tall[:, _columns_in_memory(weight).argsort()]
            sides[is_right] = [*tall, side.lengths[0].to("cpu", copy=True)]
    return sides
