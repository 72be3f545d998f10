"""Tells when a DDP model is inside `join`, where a collective of ours would hang.

PyTorch tells only the objects that are listed in `Join([...])`, and has no public way to ask. So
this reads the model's `_join_config`, and wraps its `_sync_final_model`, which ends every join. A
PyTorch without them costs only the runs that use `join`.
"""

import functools
import weakref
from collections import Counter
from typing import Any

import torch.distributed as dist

from lrpilot.watch.replicas import digest, store_of

watched: weakref.WeakKeyDictionary[Any, "Joins"] = weakref.WeakKeyDictionary()  # by DDP model
_joined = Counter[str]()  # how many models of each layout have been in a join


class Joins:
    def __init__(self, model: Any) -> None:
        self.model: Any = weakref.ref(model)
        self.group, self.layout = model.process_group, digest([*dict(model.named_parameters())])
        self.followers: weakref.WeakSet[Any] = weakref.WeakSet()  # each is a `Ranks`
        self.followed = Counter[str]()  # how many there have been, by their optimizers' layouts
        self.ended: Any = None  # the model keeps a join's config after its end
        self.exits = self.store.add("exits", 0) if self.inside else 0  # of all ranks, so far
        watched[model] = model._sync_final_model = self

    def __reduce__(self) -> Any:
        """A copy of the model gets DDP's own method."""
        return getattr, (self.model(), "_sync_final_model")

    @functools.cached_property
    def store(self) -> Any:
        _joined[self.layout] += 1
        return dist.PrefixStore(f"join/{self.layout}/{_joined[self.layout]}", store_of(self.group))

    def follow(self, ranks: Any, layout: str) -> int:
        """Returns a serial number, which is the same on all ranks."""
        self.followers.add(ranks)
        self.followed[layout] += 1
        return self.followed[layout]

    @property
    def inside(self) -> bool:
        """A join that throws when a rank runs out keeps the ranks in step, and does not count."""
        config = getattr(self.model(), "_join_config", None)
        throws = getattr(config, "throw_on_early_termination", False)
        return getattr(config, "enable", False) and not throws and config is not self.ended

    def __call__(self, is_last_joiner: bool) -> None:
        model, before = self.model(), self.exits
        for ranks in self.followers if is_last_joiner else ():
            ranks.leave_state()
        self.store.add("exits", 1)
        type(model)._sync_final_model(model, is_last_joiner)  # it waits for all ranks
        for ranks in self.followers:
            ranks.catch_up()
        # A rank that has had no input yet does not see this end, so then it counts for none.
        self.exits = self.store.add("exits", 0)
        if self.exits - before == dist.get_world_size(self.group):
            self.ended = model._join_config
