"""Spawns the worker and test processes, hears from them, and restarts those that fail."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.multiprocessing  # noqa: F401 (it makes shared tensors travel as such)

from lrpilot.errors import UserError
from lrpilot.run.processes import become_child, forking_context
from lrpilot.run.progress import Phase, Reporter, SharedProgress

_FORGIVEN_AFTER = 3600.0
_STARTUP_SECONDS = 120.0  # making the environment is not a hang
# A child and all that its environment starts share a process group with this shell, which kills
# the group when the parent closes its input or dies. No Python code runs after a SIGKILL.
_GUARD = ["/bin/sh", "-c", "trap '' HUP TERM TSTP; read _; kill -s KILL 0", "lrpilot-guard"]


@dataclass
class Child:
    title: str
    slot: int
    rank: int | None
    target: Callable[..., None]
    arguments: tuple[Any, ...]
    process: Any = None
    guard: Any = None
    pipe: Connection | None = None
    cause: str | UserError | None = None
    failures: list[float] = field(default_factory=list)


def _child_main(
    target: Callable[..., None], arguments: tuple, reporter: Reporter, settings: tuple, group: int
) -> None:
    become_child(*settings)
    try:
        os.setpgid(0, group)
    except OSError:  # the guard has gone, so the parent died while this process was starting
        os._exit(1)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may still print
    try:
        target(*arguments, reporter=reporter)
    except BaseException as error:
        assert reporter.pipe is not None
        with contextlib.suppress(OSError):
            reporter.flush()
            reporter.pipe.send(
                UserError(str(error)) if isinstance(error, UserError) else traceback.format_exc()
            )
        sys.exit(1)


def _describe(exitcode: int) -> str:
    if exitcode >= 0:
        return f"it exited with status {exitcode}"
    name = signal.Signals(-exitcode).name if -exitcode in set(signal.Signals) else -exitcode
    hint = " (by hand, or by the kernel when memory ran out)" if name == "SIGKILL" else ""
    return f"it was killed by {name}{hint}"


class Children:
    """They are not daemons, so that an environment may start processes of its own."""

    def __init__(
        self, progress: SharedProgress, threads: int, max_restarts: int, hang_timeout: float
    ) -> None:
        self.progress, self.threads = progress, threads
        self.max_restarts, self.hang_timeout = max_restarts, hang_timeout
        self.running: list[Child] = []
        self.failure: str | None = None  # the one that it gave up on
        self.causes, self.polled = set[str](), time.monotonic()

    def start(self, child: Child) -> None:
        context, settings = forking_context(), (self.threads, dict(os.environ))
        child.pipe, sender = context.Pipe(duplex=False)
        reporter = Reporter(self.progress, child.slot, child.rank, sender)
        child.guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        arguments = (child.target, child.arguments, reporter, settings, child.guard.pid)
        child.process = context.Process(target=_child_main, args=arguments, name=child.title)
        child.cause, self.progress.beats[child.slot] = None, time.monotonic() + _STARTUP_SECONDS
        child.process.start()
        sender.close()
        self.running.append(child)

    def poll(self, timeout: float, wanted: Callable[[Child], bool]) -> list[dict[str, Any]]:
        """Collect records. A child that fails while it is `wanted` is reported and restarted."""
        pipes = [child.pipe for child in self.running if child.pipe]
        wait(pipes + [child.process.sentinel for child in self.running], timeout)
        now, records = time.monotonic(), []
        if now - self.polled > timeout + 5:  # the parent was held up, so its children were too
            self.progress.beats[:] = self.progress.beats.clip(min=now)
        self.polled = now
        for child in list(self.running):
            if child.cause is None and now - self.progress.beats[child.slot] > self.hang_timeout:
                child.cause = f"it hung: no decision for {self.hang_timeout:g} s (--hang-timeout)"
            if child.cause is not None:  # after a crash, it may wait for its own threads for ever
                child.process.kill()
            exitcode = child.process.exitcode
            if exitcode is not None:
                child.guard.communicate()  # what it started may hold its pipe open
            records += self._receive(child)
            if exitcode is not None:
                self._forget(child)
                early = self.progress.phase == Phase.RUN and not self.progress.exhausted
                if (exitcode != 0 or early) and wanted(child):
                    records.append(self._recover(child, child.cause or _describe(exitcode)))
        return records

    def suspend_with_parent(self) -> None:
        """Ctrl-Z reaches only the parent's process group."""
        self._signal_groups(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_groups(signal.SIGCONT)

    def _signal_groups(self, number: int) -> None:
        for child in self.running:
            with contextlib.suppress(OSError):
                os.killpg(child.guard.pid, number)

    def _receive(self, child: Child) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        try:
            while child.pipe is not None and child.pipe.poll():
                message = child.pipe.recv()
                if isinstance(message, list):
                    records += message
                else:
                    child.cause = message
        except (EOFError, OSError):
            child.pipe = None
        return records

    def _forget(self, child: Child) -> None:
        self.running.remove(child)
        child.process.close()
        child.pipe = None

    def _recover(self, child: Child, cause: str | UserError) -> dict[str, Any]:
        now, text = time.monotonic(), str(cause).rstrip().rstrip(".")
        child.failures = [t for t in child.failures if now - t < _FORGIVEN_AFTER] + [now]
        separator = "\n" if "\n" in text else ". "
        whole = f"{child.title} failed: {text}"
        if isinstance(cause, UserError) and not self.progress.has_learned:
            self.failure, outcome = whole, "Stopping, since nothing has worked so far."
        elif len(child.failures) > self.max_restarts:
            self.failure = whole
            outcome = f"Giving up after {self.max_restarts} restarts (--max-restarts)."
        else:
            self.start(child)
            outcome = f"Restarted it ({len(child.failures)} of {self.max_restarts})."
        message = (
            f"{child.title} failed in the same way. " if text in self.causes else whole + separator
        )
        if isinstance(cause, UserError) or "\n" in text:
            self.causes.add(text)
        return self.progress.stamp("event", {"rank": child.rank, "message": message + outcome})

    def kill(self, which: Callable[[Child], bool] = lambda child: True) -> None:
        for child in filter(which, list(self.running)):
            child.process.kill()
            child.process.join()
            child.guard.communicate()
            self._forget(child)
