"""Whether an optimizer's weight decay can be steered, and in what unit."""

from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.optim.origin import looks_trained, typical_size
from lrpilot.optim.whitened_adamw import WhitenedAdamW
from lrpilot.watch.nesting import algorithm_of, innermost

_TOWARD_START = 10.0  # pretrained weights move that much less, and lose nothing by going back


def decay_unit(optimizer: Optimizer) -> float | None:
    """None for pretrained weights under AdamW, whose decay toward zero would erase them."""
    inner = innermost(optimizer)
    weights = [weight for group in inner.param_groups for weight in group["params"]]
    if isinstance(inner, WhitenedAdamW):
        return (_TOWARD_START if looks_trained(weights) else 1) / typical_size(weights)
    name = type(algorithm_of(inner)).__name__
    if not ("AdamW" in name or all(g.get("decoupled_weight_decay") for g in inner.param_groups)):
        raise UserError(
            f"weight_decay=True needs a decay that is kept apart from the gradient, and {name}'s "
            "is not known to be. Use AdamW, or leave weight_decay out."
        )
    return None if looks_trained(weights) else 1 / typical_size(weights)
