"""Observations and actions of Dict and Tuple spaces are nests of arrays."""

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map_leaves(function, value) for value in nest)
    return function(nest)
