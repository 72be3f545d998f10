"""Observations and actions: arrays or tensors, which Dict and Tuple spaces nest."""

import sys
from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, nest[key], *(o[key] for o in others)) for key in nest}
    if isinstance(nest, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(nest, *others, strict=True))
    return function(nest, *others)


def is_tensor(value: Any) -> bool:
    # Nothing is a tensor before torch is imported, and light subprocesses never import it.
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(value)


def to_numpy(value: Any) -> Any:
    # [()] turns a 0-d array into a scalar, which tabular environments use as a key.
    return value.numpy(force=True)[()] if is_tensor(value) else value


def in_kind(value: Any, template: Any) -> Any:
    """`value` as a tensor on the device of `template`, if that nest holds tensors."""
    leaves: list[Any] = []
    map_leaves(leaves.append, template)
    if not leaves or not is_tensor(leaves[0]):
        return to_numpy(value)
    return sys.modules["torch"].as_tensor(value, device=leaves[0].device)
