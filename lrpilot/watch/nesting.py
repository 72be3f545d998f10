"""Finds the optimizer inside wrappers: Accelerate's, Lightning's, Lookahead, SAM or ZeRO."""

from torch.optim import Optimizer


def _held(optimizer: Optimizer) -> list[Optimizer]:
    values = getattr(optimizer, "__dict__", {}).values()
    return [value for value in values if isinstance(value, Optimizer) and value is not optimizer]


def _same_groups(one: Optimizer, other: Optimizer) -> bool:
    return list(map(id, getattr(one, "param_groups", ()))) == list(map(id, other.param_groups))


def innermost(optimizer: Optimizer) -> Optimizer:
    """The one that takes the steps of all these groups."""
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return innermost(inner)
    sharing = [held for held in _held(optimizer) if _same_groups(optimizer, held)]
    return innermost(sharing[0]) if sharing else optimizer


def algorithm_of(optimizer: Optimizer) -> Optimizer:
    """The one that works out a step, though perhaps for one rank's share of the weights only."""
    held = _held(optimizer := innermost(optimizer))
    return innermost(held[0]) if len(held) == 1 else optimizer
