"""The machines of a run under torchrun, and the background merge that joins their work.

A run on one machine is a cluster of one, which never touches torch.distributed.
"""

import contextlib
import datetime
import os
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from lrpilot.control.stats import RunningStats, pool
from lrpilot.run.link import COUNTS, Board

# Long enough for the slowest machine to prepare its data. A dead peer is noticed at once.
_TIMEOUT = datetime.timedelta(minutes=10)


class Cluster:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, 0
        self.job = os.environ.get("TORCHELASTIC_RUN_ID")

    @property
    def leads(self) -> bool:
        """Whether this machine tests, saves and logs."""
        return self.rank == self.leader

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, self.leader)
        return values[0]

    def is_restart(self) -> bool:
        return any(self.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))))

    def elect(self, state: dict[str, Any] | None) -> dict[str, Any] | None:
        """The furthest checkpoint of any machine, which then leads: ranks can change on restart."""
        reach = self.gather(-1 if state is None else state["updates"])
        self.leader = reach.index(max(reach))
        return self.broadcast(state)


@contextlib.contextmanager
def join_cluster() -> Iterator[Cluster]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Cluster()
        return
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield Cluster(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


class Merger(threading.Thread):
    """Each round averages the machines' moves since the last, weighted by their updates.

    The workers never wait: what they do during a round stays in the model and joins the next.
    The last round comes after every worker has stopped, and leaves all the weights equal.
    """

    def __init__(
        self, cluster: Cluster, model: torch.nn.Module, board: Board, pause: float
    ) -> None:
        super().__init__(daemon=True)
        self.cluster, self.board, self.pause = cluster, board, pause
        self.parameters = list(model.parameters())
        self.stats = [m.rows.numpy() for m in model.modules() if isinstance(m, RunningStats)]
        self.anchor = self._weights()
        self.loaded = [table[0].copy() for table in (board.counts, *self.stats)]
        self.merged_updates = 0.0
        self.outgoing, self.incoming = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        # Set by the run, and by this thread.
        self.wants_stop = self.stopped = False
        self.others_stop = False
        self.error: str | None = None

    def _weights(self) -> torch.Tensor:
        return parameters_to_vector(self.parameters).detach()

    def run(self) -> None:
        try:
            while not self.merge():
                time.sleep(self.pause)
        except RuntimeError as error:
            self.error = f"Lost contact with another machine: {str(error).splitlines()[0]}"

    def merge(self) -> bool:
        """One round. Returns whether it was the last."""
        votes = [self.wants_stop, self.stopped]
        counts = self.board.counts[1:].sum(axis=0)
        updates = counts[COUNTS.index("updates")]
        weight, self.merged_updates = updates - self.merged_updates, updates
        move = self._weights() - self.anchor
        total = torch.cat([weight * move, move.new_tensor([weight])])
        dist.all_reduce(total)
        merged = total[:-1] / total[-1].clamp(min=1)
        self.anchor += merged

        own = [np.array(votes, float), counts, *(pool(rows[1:]).ravel() for rows in self.stats)]
        table = torch.zeros(self.cluster.size, sum(map(len, own)), dtype=torch.float64)
        dist.all_gather(list(table), torch.from_numpy(np.concatenate(own)))
        all_votes, *parts = np.split(table.numpy(), np.cumsum([len(x) for x in own[:-1]]), axis=1)
        others = [np.delete(part, self.cluster.rank, axis=0) for part in parts]
        self.board.counts[0] = self.loaded[0] + others[0].sum(axis=0)
        for rows, loaded, theirs in zip(self.stats, self.loaded[1:], others[1:], strict=True):
            rows[0] = pool(np.concatenate([loaded[None], theirs.reshape(-1, *loaded.shape)]))
        self.others_stop, last = bool(all_votes[:, 0].any()), bool(all_votes[:, 1].all())

        sizes = [p.numel() for p in self.parameters]
        new = self.anchor if last else merged - move
        for p, part in zip(self.parameters, new.split(sizes), strict=True):
            (p.data.copy_ if last else p.data.add_)(part.view_as(p))
        self._pass_records()
        return last

    def _pass_records(self) -> None:
        records = drain(self.outgoing)
        gathered: Any = [None] * self.cluster.size if self.cluster.leads else None
        dist.gather_object(records, gathered, dst=self.cluster.leader)
        for theirs in gathered or []:
            self.incoming.put(theirs)


def drain(batches: queue.SimpleQueue) -> list[Any]:
    return [record for _ in range(batches.qsize()) for record in batches.get()]
