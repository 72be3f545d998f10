"""Tells schedulers about DDP's `join`, inside which a collective of their own would hang.

PyTorch tells only the objects that are listed in `Join([...])`, and `model.join()` lists the model
alone. So `Join`'s entry and exit are wrapped; what they do for the model stays as it is.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_open: list[Any] = []
_followers: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()


def joining() -> bool:
    return bool(_open)


def follow(ranks: Any, scheduler: Callable[[], Any]) -> None:
    _followers[ranks] = scheduler


def _wrap(kind: Any) -> None:
    enter, leave = kind.__enter__, kind.__exit__

    @functools.wraps(enter)
    def __enter__(join: Any) -> Any:
        if join._enable:
            _open.append(join)
        return enter(join)

    @functools.wraps(leave)
    def __exit__(join: Any, error: Any, *details: Any) -> Any:
        if join not in _open:
            return leave(join, error, *details)
        _open.remove(join)
        pairs = [(ranks, alive) for ranks, held in list(_followers.items()) if (alive := held())]
        try:
            for ranks, scheduler in () if error else pairs:
                ranks.leave_state(scheduler)
            result = leave(join, error, *details)  # returns when all ranks have come here
            for ranks, scheduler in () if error else pairs:
                ranks.catch_up(scheduler)
            return result
        finally:
            for ranks, _ in pairs:
                ranks.joins, ranks.proposals = ranks.joins + 1, 0

    kind.__enter__, kind.__exit__ = __enter__, __exit__


if dist.is_available():
    from torch.distributed.algorithms.join import Join

    _wrap(Join)
