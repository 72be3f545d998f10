"""Runs independent jobs in parallel, and keeps their results under keys made of their content."""

import json
import os
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import connection
from pathlib import Path
from typing import Any, Self

from lrpilot.errors import UserError
from lrpilot.files import append_lines, read_records
from lrpilot.run.machine import threads_each
from lrpilot.run.processes import become_child, forking_context
from lrpilot.terminal import StatusLine, clock

Record = dict[str, Any]
Jobs = Mapping[str, Callable[[], Record]]
_SECONDS_TO_LEAVE = 3.0


class JobPool:
    """Leaving it ends its own processes, and no others: at once, if they are still at work."""

    def __init__(self, workers: int) -> None:
        settings = (threads_each(workers), dict(os.environ))
        self.executor = ProcessPoolExecutor(workers, forking_context(), become_child, settings)
        self.pending: dict[Future, Hashable] = {}

    def submit(self, key: Hashable, job: Callable[[], Any]) -> None:
        self.pending[self.executor.submit(job)] = key

    def finished(self, timeout: float | None = None) -> dict[Any, Any]:
        """The results that have come since the last call. It waits for one."""
        done, _ = wait(self.pending, timeout, FIRST_COMPLETED)
        try:
            return {self.pending.pop(future): future.result() for future in done}
        except BrokenProcessPool as error:
            raise UserError("A worker died, perhaps for lack of memory.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        processes = list((self.executor._processes or {}).values())
        self.executor.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE * (not self.pending)
        for process in processes:  # one that leaves by itself first stops its DataLoaders' workers
            connection.wait([process.sentinel], max(0, deadline - time.monotonic()))
            process.kill()


class Store:
    """One line of JSON a result. A key is a digest of all that decides the result."""

    def __init__(self, path: Path) -> None:
        records = read_records(path) if path.exists() else []
        self.path, self.results = path, {r["key"]: r for r in records if "key" in r}

    def fill(self, jobs: Jobs, workers: int, noun: str) -> list[Record]:
        """Does those jobs whose results it lacks, and returns the results of all."""
        self.follow(lambda: jobs, workers, noun)
        return [self.results[key] for key in jobs]

    def follow(self, plan: Callable[[], Jobs], workers: int, noun: str) -> None:
        """Does the jobs of a plan that may grow with their results, all in the same processes."""
        if plan().keys() <= self.results.keys():
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line, began, before = StatusLine(), time.monotonic(), len(self.results)
        with JobPool(workers) as pool:
            while not (jobs := plan()).keys() <= self.results.keys():
                for key, job in jobs.items():
                    if key not in self.results:
                        pool.submit(key, job)
                while pool.pending:
                    self._keep(pool)
                    left, done = len(pool.pending), len(self.results) - before
                    wait = clock((time.monotonic() - began) * left / done)
                    count = f"{len(jobs) - left}/{len(jobs)} {noun}"
                    line.show([(count, "cyan"), (f"{wait} left", "yellow")])
        line.clear()

    def _keep(self, pool: JobPool) -> None:
        try:
            results = pool.finished()
        except UserError as error:
            dead = isinstance(error.__cause__, BrokenProcessPool)
            cure = " What has finished is kept: repeat the command, with fewer --workers."
            raise UserError(f"{error}{cure * dead}") from error
        for key, result in results.items():
            self.results[key] = result | {"key": key}
            append_lines(self.path, json.dumps(self.results[key]) + "\n")
