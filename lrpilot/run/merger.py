"""The background thread that joins the work of a run's machines."""

import queue
import threading
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from lrpilot.control.stats import RunningStats, pool
from lrpilot.run.cluster import Cluster, lost_contact
from lrpilot.run.progress import COUNTS, SharedProgress


class Merger(threading.Thread):
    """Each round averages the machines' moves since the last, weighted by their updates.

    The workers never wait: what they do during a round stays in the model and joins the next.
    The last round comes after every worker has stopped, and leaves all the weights equal.
    """

    def __init__(
        self, cluster: Cluster, model: torch.nn.Module, progress: SharedProgress, pause: float
    ) -> None:
        super().__init__(daemon=True)
        self.cluster, self.progress, self.pause = cluster, progress, pause
        self.parameters = list(model.parameters())
        self.stats = [m.rows.numpy() for m in model.modules() if isinstance(m, RunningStats)]
        self.anchor = self._weights()
        self.loaded = [table[0].copy() for table in (progress.counts, *self.stats)]
        self.merged_updates = 0.0
        self.outgoing, self.incoming = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        self.wants_stop = self.stopped = False  # the run's votes
        self.others_stop = False
        self.error: str | None = None

    def _weights(self) -> torch.Tensor:
        return parameters_to_vector(self.parameters).detach()

    def run(self) -> None:
        try:
            while not self.merge():
                time.sleep(self.pause)
        except RuntimeError as error:
            self.error = lost_contact(error)

    def merge(self) -> bool:
        """One round. Returns whether it was the last."""
        votes = [self.wants_stop, self.stopped]
        counts = self.progress.counts[1:].sum(axis=0)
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
        self.progress.counts[0] = self.loaded[0] + others[0].sum(axis=0)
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
