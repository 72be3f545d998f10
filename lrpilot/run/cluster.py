"""The machines of a run under torchrun: how they meet, agree and part.

A run on one machine is a cluster of one, which never touches torch.distributed.
"""

import contextlib
import datetime
import hashlib
import os
import socket
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch.distributed as dist

from lrpilot.errors import UserError

# Long enough for the slowest machine to prepare its data. A closed socket is noticed at once.
_TIMEOUT = datetime.timedelta(minutes=10)


def lost_contact(error: Exception) -> str:
    return "Lost contact with another machine: " + str(error).partition("\n")[0]


@contextlib.contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(f"{lost_contact(error)} See that machine's output.") from error


class Cluster:
    def __init__(self, rank: int = 0, size: int = 1, patient: Any = None) -> None:
        """`patient` is a process group that waits for as long as a verdict may take."""
        self.rank, self.size, self.leader, self._patient = rank, size, 0, patient
        self.job = os.environ.get("TORCHELASTIC_RUN_ID")
        self._agent_pid = os.getppid()
        # An agent outlives the restarts that it makes, but does not count them all.
        self.agents: list[str] = []
        if self.job is not None:
            born = psutil.Process(self._agent_pid).create_time()
            agent = f"{socket.gethostname()} {self._agent_pid} {born:.0f}"
            self.agents = self.gather(hashlib.sha256(agent.encode()).hexdigest()[:16])

    @property
    def leads(self) -> bool:
        """Whether this machine tests, saves and logs."""
        return self.rank == self.leader

    @property
    def keeps_spare(self) -> bool:
        """Whether this machine keeps a checkpoint in case the leader's disk is lost."""
        return not self.leads and self.rank == (self.leader + 1) % self.size

    @property
    def orphaned(self) -> bool:
        """A killed agent leaves its process running, where it would block a replacement."""
        return self.job is not None and os.getppid() != self._agent_pid

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with _in_contact():
                dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        values = [value]
        if self.size > 1:
            with _in_contact():
                dist.broadcast_object_list(values, source)
        return values[0]

    def part(self, keep_waiting: Callable[[], bool]) -> None:
        """Wait for the leader. A machine that left would take torchrun's store along in time."""
        if self._patient is not None:
            meeting: Any = dist.barrier(self._patient, async_op=True)
            while not meeting.is_completed():  # as it also is when another machine has gone
                time.sleep(0.1)
                if not (keep_waiting() or meeting.is_completed()):
                    abandon_cluster()

    def all_problems(self, own: list[str]) -> list[str]:
        """Every machine's, so that they all refuse together and each can say why."""
        ranks: dict[str, list[int]] = {}
        for rank, problems in enumerate(self.gather(own)):
            for problem in dict.fromkeys(problems):
                ranks.setdefault(problem, []).append(rank)
        return [
            text if len(where) == self.size else f"Machine {', '.join(map(str, where))}: {text}"
            for text, where in ranks.items()
        ]


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name for this attempt's keys, which no earlier attempt can have left in the store.

    torchrun keeps its store across restarts, so gloo would dial the addresses of dead processes.
    The restart count cannot be the name: a replacement machine counts from 0.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    deadline, waiting = time.monotonic() + _TIMEOUT.total_seconds(), list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{name}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"Machines {waiting} did not join within {_TIMEOUT}. See their output.")
        for other in waiting:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.05)
    return name


@contextlib.contextmanager
def join_cluster() -> Iterator[Cluster]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Cluster()
        return
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise UserError("Give torchrun --nproc-per-node 1; --workers sets a machine's processes.")
    with _in_contact():
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        store = dist.PrefixStore("lrpilot", store)
        store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        patient = dist.new_group(timeout=datetime.timedelta(days=20))
    try:
        yield Cluster(rank, size, patient)
    finally:
        dist.destroy_process_group()


def abandon_cluster() -> None:
    """Exit in mid-collective. An orderly exit would wait for what may never end.

    The status and the closed sockets fail every machine, which is what makes torchrun restart.
    """
    with contextlib.suppress(OSError):
        if sys.exception() is not None:
            traceback.print_exc()
        sys.stdout.flush()
    os._exit(1)
