"""How the ranks of a distributed run come to the same rates.

Every rank makes the same exchanges, whatever it has been given, so none waits in vain.
"""

import io
import itertools
import json
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from lrpilot.control.driver import VALIDATIONS
from lrpilot.watch import ddp_join

_KEPT_PROPOSALS = 1000
_serials = itertools.count()  # ranks build their schedulers in the same order


class Ranks:
    def __init__(self, scheduler: LRScheduler, group: Any) -> None:
        """`group` is a process group, None for all ranks, or False for this one alone."""
        self.group, self.optimizer = group, scheduler.optimizer
        self.serial = None if group is False else next(_serials)
        self.joins = self.proposals = 0
        if group is not False:
            ddp_join.follow(self, weakref.ref(scheduler))

    @property
    def active(self) -> bool:
        return self.group is not False and dist.is_available() and dist.is_initialized()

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
        if self.active and ddp_join.joining():
            return torch.tensor(self._first_proposal(values.tolist()), device="cpu")
        if self.active:
            values = values.to(self._device)
            dist.all_reduce(values, group=self.group)
        return values

    def loss(self, loss: Tensor | None) -> Tensor | None:
        """For `LossQueue.push`: the sum of the ranks' losses, and how many had one."""
        if not self.active:
            return loss
        if loss is None:
            return self.total(torch.zeros(2, dtype=torch.float32, device=self._device))
        return self.total(torch.stack([loss, torch.ones_like(loss)]))

    def news(self, has_gradient: bool, validations: list[float]) -> tuple[bool, list[float]]:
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
        if ddp_join.joining():
            return self._first_proposal(action)
        choice = torch.tensor(action, dtype=torch.float64, device=self._device)
        dist.broadcast(choice, group=self.group, group_src=0)
        return choice.tolist()

    @property
    def _store(self) -> Any:
        group: Any = self.group or dist.group.WORLD
        store = dist.distributed_c10d._get_process_group_store(group)
        return dist.PrefixStore(f"lrpilot/{self.serial}", store)

    def _first_proposal(self, value: Any) -> Any:
        """Any rank may have run out of inputs, so none is waited for: the first to come decides."""
        store, self.proposals = self._store, self.proposals + 1
        if self.proposals > _KEPT_PROPOSALS:
            store.delete_key(f"{self.joins}/{self.proposals - _KEPT_PROPOSALS}")
        return json.loads(
            store.compare_set(f"{self.joins}/{self.proposals}", "", json.dumps(value))
        )

    def leave_state(self, scheduler: LRScheduler) -> None:
        """On running out of inputs. The rank that gets furthest is the last to write."""
        if self.active:
            torch.save(scheduler.state_dict(), buffer := io.BytesIO())
            self._store.set(f"state/{self.joins % 2}", buffer.getvalue())

    def catch_up(self, scheduler: LRScheduler) -> None:
        """Once all ranks have left their states."""
        if self.active:
            content = io.BytesIO(self._store.get(f"state/{self.joins % 2}"))
            state = torch.load(content, weights_only=True)
            if state["last_epoch"] > scheduler.last_epoch:
                scheduler.load_state_dict(state)
