"""What the first sizes of an optimizer's weights say about its rates and its decay."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.optim.origin import learning, looks_trained, typical_size
from lrpilot.optim.shards import whole
from lrpilot.optim.whitened_adamw import WhitenedAdamW
from lrpilot.watch.groups import role_of
from lrpilot.watch.nesting import algorithm_of, innermost

_FEW, _MOST_BOOST = 4, 6.0


def gain_boost(optimizer: Optimizer) -> float:
    """Gains that are only a few numbers are constants in raw units, with their own size to go."""
    groups = innermost(optimizer).param_groups
    if any(is_lazy(weight) for group in groups for weight in group["params"]):
        return 1.0
    gains = [gain for group in groups if role_of(group) == "gain" for gain in group["params"]]
    matrices = [weight for group in groups for weight in group["params"] if weight.dim() > 1]
    few = gains and all(0 < gain.numel() <= _FEW for gain in gains)
    if not (few and matrices) or isinstance(innermost(optimizer), WhitenedAdamW):
        return 1.0
    size = max(float(whole(gain.detach()).abs().max()) for gain in gains)
    return min(max(1.0, size / typical_size(matrices)), _MOST_BOOST)


def decay_unit(optimizer: Optimizer) -> float | None:
    """None for pretrained weights under AdamW, whose decay toward zero would erase them."""
    inner = innermost(optimizer)
    weights = learning(inner.param_groups)
    if isinstance(inner, WhitenedAdamW):
        return inner.decay_unit()
    name = type(algorithm_of(inner)).__name__
    if not ("AdamW" in name or all(g.get("decoupled_weight_decay") for g in inner.param_groups)):
        raise UserError(
            f"weight_decay=True needs a decay that is kept apart from the gradient, and {name}'s "
            "is not known to be. Use AdamW, or leave weight_decay out."
        )
    return None if looks_trained(weights) else 1 / typical_size(weights)


def before_steps(optimizer: Optimizer, method: Callable[[], None]) -> None:
    """Call a method before each of the optimizer's steps, for as long as its owner lives."""

    @torch.compiler.disable
    def hook(*_: Any) -> None:
        if (alive := held()) is not None:
            alive()

    handle = optimizer.register_step_pre_hook(hook)
    held = weakref.WeakMethod(method, lambda _: handle.remove())
