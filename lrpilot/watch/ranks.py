"""How the ranks of a distributed run come to the same rates.

Every rank that shares the weights makes the same exchanges, whatever it has been given, so none
waits in vain.
"""

import io
import json
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lrpilot.control.overfitting import VALIDATIONS
from lrpilot.watch import ddp_join, replicas

_KEPT_PROPOSALS = 1000


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first() -> bool:
    return not _distributed() or dist.get_rank() == 0


class Ranks:
    wrapper: Any = staticmethod(lambda: None)  # returns the DDP model, or DeepSpeed's engine
    stop_looking: Any = staticmethod(lambda: None)
    layout: str | None = None  # as it was announced
    joins: Any = None  # those of the DDP model
    store: Any = None  # shared with the ranks that steer these weights in a join
    serial = proposals = 0

    def __init__(self, steering: Any, optimizer: Optimizer, group: Any) -> None:
        """`group` is a process group, False for this rank alone, or None to find that out."""
        self.group = self.given = group
        self.optimizer = optimizer
        self.steering: Any = weakref.ref(steering)
        if group is None and _distributed():
            replicas.announce(layout := replicas.layout_of(optimizer))
            self.layout = layout
        if group is not False and _distributed() and dist.get_world_size() > 1:
            self._look_for_wrapper()

    def __getstate__(self) -> dict[str, Any]:
        return {"group": self.given, "given": self.given, "optimizer": self.optimizer}

    def _look_for_wrapper(self) -> None:
        """Nothing leads from a weight to its DDP model, so watch what runs until the first step."""
        me = weakref.ref(self)

        def before_forward(module: nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and (ranks := me()):
                for each in (module, *module.children()):  # torch.compile's wrapper has it as one
                    if ranks.stop_looking.alive:
                        ranks._meet_module(each)

        if not replicas.is_split(self.optimizer):
            warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")
            hook = register_module_forward_pre_hook(before_forward)
            self.stop_looking = weakref.finalize(self, hook.remove)
        for model in list(ddp_join.watched):
            if replicas.places_in(model, self.optimizer):
                self._meet_module(model)

    def _meet_module(self, module: nn.Module) -> None:
        if replicas.is_deepspeed(module):
            self.wrapper = weakref.ref(module)
            self.stop_looking()
        elif isinstance(module, DistributedDataParallel) and module is not self.wrapper():
            self.wrapper = weakref.ref(module)
            self.joins = ddp_join.watched.get(module) or ddp_join.Joins(module)
            self.serial = self.joins.follow(self, replicas.layout_of(self.optimizer))
            if replicas.places_in(module, self.optimizer):
                self.stop_looking()
                self.catch_up()

    @property
    def in_join(self) -> bool:
        return self.joins is not None and self.joins.inside

    def meet(self, length: int | None) -> None:
        """After a step. Inside a join a rank may never take one, so it is put off until after."""
        self.stop_looking()
        if self.group is None and _distributed() and not self.in_join:
            self.group = self._group_that_shares(self.layout, length)

    def _group_that_shares(self, layout: str | None, length: int | None) -> Any:
        return replicas.group_that_shares(self.optimizer, self.wrapper(), layout, length)

    def first_action(self, action: Any) -> Any:
        """For a first decision that depends on the rank's data, and comes before any step."""
        if self.group is not None or not _distributed() or self.in_join:
            return self.action(action)
        self.group = self._group_that_shares(None, None)
        action, self.group = self.action(action), None
        return action

    @property
    def active(self) -> bool:
        known = self.group is not None or self.in_join
        return known and self.group is not False and _distributed()

    @property
    def _device(self) -> torch.device:
        backend = dist.get_backend(self.group)
        device = next(p for group in self.optimizer.param_groups for p in group["params"]).device
        if backend == "gloo":
            return torch.device("cpu")
        offloaded = device.type == "cpu" and backend == "nccl"
        return torch.device("cuda", torch.cuda.current_device()) if offloaded else device

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks. It does not wait for a GPU."""
        if self.active and self.in_join:
            return torch.tensor(
                self._first_proposal(values.tolist()), dtype=values.dtype, device="cpu"
            )
        if self.active:
            values = values.to(self._device)
            dist.all_reduce(values, group=self.group)
        return values

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value. Inside a join no rank can be waited for."""
        if not self.active or self.in_join:
            return [value]
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_rank(self, rank: int, value: Any) -> Any:
        if self.active and not self.in_join:
            dist.broadcast_object_list(box := [value], group=self.group, group_src=rank)
            return box[0]
        return value

    def pool(self, has_gradient: bool, validations: list[float]) -> tuple[bool, list[float]]:
        """Whether any rank has a gradient, and the mean validation losses of those with some."""
        if not self.active:
            return has_gradient, validations
        rows = [[0.0, 0.0]] * (VALIDATIONS - len(validations)) + [[v, 1.0] for v in validations]
        table = torch.tensor([[has_gradient, 1.0], *rows], dtype=torch.float32, device="cpu")
        (found, _), *rows = self.total(table).tolist()
        return found > 0, [total / count for total, count in rows if count]

    def action(self, action: Any) -> Any:
        """Other hardware could tip a choice, so one rank's counts for all."""
        if not self.active:
            return action
        if self.in_join:
            return self._first_proposal(action)
        choice = torch.tensor(action, dtype=torch.float64, device=self._device)
        dist.broadcast(choice, group=self.group, group_src=0)
        return choice.tolist()

    def _store_in_join(self) -> Any:
        if self.store is None:
            name = replicas.name_of(self.optimizer, self.wrapper())
            self.store = dist.PrefixStore(f"{name}/{self.serial}", self.joins.store)
        return self.store

    def _first_proposal(self, value: Any) -> Any:
        """Any rank may have run out of inputs, so none is waited for: the first to come decides."""
        store = self._store_in_join()
        self.proposals += 1
        if self.proposals > _KEPT_PROPOSALS:
            store.delete_key(str(self.proposals - _KEPT_PROPOSALS))
        return json.loads(store.compare_set(str(self.proposals), "", json.dumps(value)))

    def leave_state(self) -> None:
        """At the end of a join, on a rank that ran out last."""
        if self.proposals:
            torch.save([self.proposals, self.steering().steering_state()], buffer := io.BytesIO())
            self.store.set("state", buffer.getvalue())

    def catch_up(self) -> None:
        """After that, on the others. One that had no input at all does it at its first forward."""
        if self.active and self.in_join and self._store_in_join().check(["state"]):
            proposals, state = torch.load(io.BytesIO(self.store.get("state")), weights_only=True)
            if proposals > self.proposals:
                self.proposals = proposals
                self.steering().load_steering(state)
