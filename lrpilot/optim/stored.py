"""The part of the optimizer's state that is alike on all ranks. Its fields are the file format."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lrpilot.optim.keeping import Keeper
from lrpilot.optim.shards import local_part
from lrpilot.optim.whitening import Side, Whitener


@dataclass
class Run:
    trained: bool  # whether the first weights came from an earlier training
    typical: float  # the size of a first weight
    steps: int = 0
    usual_norm: Tensor | None = None
    uses: dict[str, float] = field(default_factory=dict)  # see `UseCounter`
    whiteners: dict[int, Whitener] = field(default_factory=dict)  # by the weight's position
    statistics: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # copies of norms' ones
    keeper: Keeper = field(default_factory=Keeper)


def run_from(saved: dict[str, Any], weights: list[Tensor], has_best: bool) -> Run:
    """From `dataclasses.asdict`. torch.distributed.checkpoint leaves the best weights out."""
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
