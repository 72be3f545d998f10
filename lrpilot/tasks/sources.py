"""Reads the user's batches: a DataLoader, a list, or a function that returns an iterator."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from lrpilot.errors import UserError

Batches = Iterable[Any] | Callable[[], Iterable[Any]]
# A stream that outlasts both of these is taken to have no end.
_MOST_BATCHES, _MOST_EXAMPLES = 10_000, 50_000


def _map_parts(batch: Any, is_part: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    if is_part(batch):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _map_parts(value, is_part, change) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [_map_parts(part, is_part, change) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """Tensors have `.to`, and so do the batches of Hugging Face and of graph libraries."""
    return _map_parts(batch, lambda part: hasattr(part, "to"), lambda part: part.to(device))


def _tensors(value: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.dim()]


def first_tensor(value: Any) -> Tensor | None:
    return next(iter(_tensors(value)), None)


def size_of(batch: Any) -> int:
    return 1 if (first := first_tensor(batch)) is None else len(first)


def generators_of(sources: Iterable[Batches]) -> list[torch.Generator]:
    owners: list[Any] = list(sources)
    for path in ("batch_sampler", "sampler", "dataset"):
        owners += [getattr(owner, path, None) for owner in owners]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [one for one in found if isinstance(one, torch.Generator)]


def passes(source: Batches) -> Iterator[Iterator[Any]]:
    """Without end. A DataLoader's workers stop once this and its last pass are dropped."""
    if isinstance(source, DataLoader):  # persistent workers would keep an earlier seed
        source = copy.copy(source)
        source._iterator = None
    while True:
        batches = iter(source if isinstance(source, Iterable) else source())
        if (first := next(batches, None)) is None:
            raise UserError(
                "it yields no batches, and must do so each time that it is read. Check its data, "
                "and `drop_last`."
            )
        yield itertools.chain([first], batches)


def ends(source: Batches) -> bool:
    if operator.length_hint(source if isinstance(source, Iterable) else source(), -1) >= 0:
        return True
    examples = itertools.accumulate(max(1, size_of(batch)) for batch in next(passes(source)))
    late = itertools.islice(examples, _MOST_BATCHES, None)
    return not any(count > _MOST_EXAMPLES for count in late)


def halves(source: Batches) -> list[Batches]:
    """Two sources with no example in common. They take turns, since the examples may be sorted.

    Batches stay whole where there are several, because their first axis may be time.
    """
    loader: Any = source
    indexed = type(source) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if indexed and loader.batch_size and len(order := list(dict.fromkeys(loader.sampler))) > 1:
        settings = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
        settings["worker_init_fn"] = loader.worker_init_fn
        return [
            DataLoader(loader.dataset, loader.batch_size, sampler=order[i::2], **settings)
            for i in range(2)
        ]
    batch, *more = itertools.islice(next(passes(source)), 2)
    if more:
        return [_EveryOther(source, i) for i in range(2)]
    if size_of(batch) < 2 or len({len(tensor) for tensor in _tensors(batch)}) > 1:
        raise UserError("it is one batch that cannot be split in two. Give the Task a `test`.")
    return [[_every_other_row(batch, i)] for i in range(2)]


def _every_other_row(batch: Any, first: int) -> Any:
    def has_rows(part: Any) -> bool:
        names = isinstance(part, list) and len(part) == size_of(batch) and not _tensors(part)
        return names or getattr(part, "ndim", 0) > 0

    return _map_parts(batch, has_rows, lambda part: part[first::2])


class _EveryOther:
    def __init__(self, source: Batches, first: int) -> None:
        self.source, self.first = source, first
        self.generator = next(iter(generators_of([source])), None)  # so that it is still seeded

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(next(passes(self.source)), self.first, None, 2)
