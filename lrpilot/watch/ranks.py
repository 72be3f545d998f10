"""How the ranks of a distributed run come to the same rates.

Every rank that shares the weights makes the same exchanges, whatever it has been given, so none
waits in vain.
"""

import io
import json
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.control.validation import VALIDATIONS
from lrpilot.watch import ddp_join, replicas

_KEPT_PROPOSALS = 1000


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first() -> bool:
    return not _distributed() or dist.get_rank() == 0


class Ranks:
    def __init__(self, steering: Any, optimizer: Optimizer, group: Any) -> None:
        """`group` is a process group, False for this rank alone, or None to find that out."""
        self.group = self.given = group
        self.optimizer = optimizer
        self.steering: Any = weakref.ref(steering)
        self.join: tuple[int, Any] = (-1, None)  # the latest one's serial, and our store in it
        self.layout, self.proposals = None, 0
        if group is None and _distributed():
            replicas.announce(layout := replicas.layout_of(self.optimizer))
            self.layout = layout
        self._follow_joins()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "group": self.given,
            "steering": None,
            "layout": None,
            "join": (-1, None),
        }

    def _follow_joins(self) -> None:
        if (
            self.steering
            and self.group is not False
            and _distributed()
            and dist.get_world_size() > 1
        ):
            ddp_join.watch()
            ddp_join.followers.add(self)

    def meet(self, length: int | None) -> None:
        """After a step. Inside a join a rank may never take one, so it is put off until after."""
        if self.group is None and _distributed():
            self._follow_joins()
            if ddp_join.current() is None:
                self.group = replicas.group_that_shares(self.optimizer, self.layout, length)

    def first_action(self, action: Any) -> Any:
        """For a first decision that depends on the rank's data, and comes before any step."""
        if self.group is not None or not _distributed() or ddp_join.current():
            return self.action(action)
        self.group = replicas.group_that_shares(self.optimizer, None, None)
        action, self.group = self.action(action), None
        return action

    @property
    def active(self) -> bool:
        known = self.group is not None or ddp_join.current() is not None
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
        if self.active and ddp_join.current():
            return torch.tensor(
                self._first_proposal(values.tolist()), dtype=values.dtype, device="cpu"
            )
        if self.active:
            values = values.to(self._device)
            dist.all_reduce(values, group=self.group)
        return values

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value. Inside a join no rank can be waited for."""
        if not self.active or ddp_join.current():
            return [value]
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_rank(self, rank: int, value: Any) -> Any:
        if self.active and not ddp_join.current():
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
        if ddp_join.current():
            return self._first_proposal(action)
        choice = torch.tensor(action, dtype=torch.float64, device=self._device)
        dist.broadcast(choice, group=self.group, group_src=0)
        return choice.tolist()

    def _store_in_join(self) -> Any:
        """Its keys are this join's, and are shared with the ranks that steer the same weights."""
        join: tuple[int, Any] = ddp_join.current() or self.join
        serial, models = join
        if serial != self.join[0]:
            name, model = replicas.identity_of(self.optimizer, models)
            store = replicas.store_of(self.group or (model and model.process_group))
            store = dist.PrefixStore(f"join/{serial}/{model and models.index(model)}/{name}", store)
            self.join, self.proposals = (serial, store), 0
        return self.join[1]

    def _first_proposal(self, value: Any) -> Any:
        """Any rank may have run out of inputs, so none is waited for: the first to come decides."""
        store = self._store_in_join()
        self.proposals += 1
        if self.proposals > _KEPT_PROPOSALS:
            store.delete_key(str(self.proposals - _KEPT_PROPOSALS))
        return json.loads(store.compare_set(str(self.proposals), "", json.dumps(value)))

    def leave_state(self) -> None:
        """At the end of a join, on a rank that ran out last."""
        if self.active and (store := self._store_in_join()) and self.proposals:
            torch.save(self.steering().steering_state(), buffer := io.BytesIO())
            store.set("state", buffer.getvalue())

    def catch_up(self) -> None:
        """After that, on the others."""
        if self.active and (store := self._store_in_join()).check(["state"]):
            state = torch.load(io.BytesIO(store.get("state")), weights_only=True)
            self.steering().load_steering(state)
