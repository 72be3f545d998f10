"""The migration of Pilot's first stored format, whose runs ended on their best weights.

A load with `full_state_dict=True` turns its keys into text, and loses its empty containers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lrpilot.optim.stored import States

_STATISTICS = ("running_mean", "running_var")


def _by_position(stored: dict[Any, Any] | None) -> dict[int, Any]:
    return {int(key): value for key, value in (stored or {}).items()}


def upgraded(
    shared: dict[str, Any], states: States, names: list[str], model: nn.Module
) -> tuple[dict[str, Any], States]:
    """`names` are those of the weights, by position."""
    apart, old = _by_position(shared.get("apart")), shared["run"] or {}
    # The "average" was that of the weights, and is now that of their steps.
    states = {
        i: state | apart.get(i, {}) | {"average": torch.zeros_like(state["average"])}
        for i, state in states.items()
    }
    copies = _by_position(old.get("statistics"))
    buffers = [name for name, _ in model.named_buffers() if name.endswith(_STATISTICS)]
    best = {names[i]: state["best"] for i, state in states.items() if "best" in state}
    if best:
        best |= {buffers[i]: copy["best"] for i, copy in copies.items() if "best" in copy}
    keeper = old.get("keeper", {})
    run = old and {
        **{key: old[key] for key in ("trained", "typical", "steps", "usual_norm")},
        "uses": old.get("uses", {}),
        "whiteners": _by_position(old.get("whiteners")),
    }
    new = {
        "run": tree_map_only(Tensor, torch.clone, run) or None,
        "apart": {},
        "steering": shared["steering"],
        "best": {
            "step": keeper.get("best_at", 0),
            "loss": keeper.get("best_loss", torch.inf),
            "misses": keeper.get("misses", 0),
            "validated_at": keeper.get("validated_at", 0),
            "weights": best,
        },
    }
    return new, states
