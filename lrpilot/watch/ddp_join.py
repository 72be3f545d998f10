"""Tells schedulers about DDP's `join`, inside which a collective of their own would hang.

PyTorch tells only the objects that are listed in `Join([...])`, and `model.join()` lists the model
alone. So once a scheduler is built in a run of several ranks, `Join` gets two hooks on entry.
"""

import functools
import gc
import itertools
import weakref
from typing import Any, NamedTuple

followers: weakref.WeakSet[Any] = weakref.WeakSet()  # each is a `Ranks`
_open: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_serials = itertools.count()  # all ranks enter the same joins


def current() -> tuple[int, list[Any]] | None:
    """The serial number of the join that this rank is inside, and the models that are in it."""
    return next(((serial, join._joinables) for join, serial in _open.items()), None)


class _Hook(NamedTuple):
    """A `JoinHook`, for the ranks that ran out last or for the others."""

    for_last: bool

    def main_hook(self) -> None: ...

    def post_hook(self, is_last_joiner: bool) -> None:
        for ranks in list(followers) if is_last_joiner == self.for_last else ():
            ranks.leave_state() if is_last_joiner else ranks.catch_up()


def _enter(join: Any) -> None:
    if join._enable:
        _open[join] = next(_serials)
    if _Hook(True) not in join._join_hooks:
        # Between the two lies DDP's own, which waits for all ranks.
        join._join_hooks = [_Hook(True), *join._join_hooks, _Hook(False)]


@functools.cache
def watch() -> None:
    from torch.distributed.algorithms.join import Join

    kind: Any = Join
    enter, leave = kind.__enter__, kind.__exit__

    @functools.wraps(enter)
    def __enter__(join: Any) -> Any:
        _enter(join)
        return enter(join)

    @functools.wraps(leave)
    def __exit__(join: Any, *error: Any) -> Any:
        try:
            return leave(join, *error)
        finally:
            _open.pop(join, None)

    kind.__enter__, kind.__exit__ = __enter__, __exit__
    for each in gc.get_objects():  # the scheduler may be built inside one
        if type(each) is Join:
            _enter(each)
