"""The parent's loop: start the children, watch the budget, save, and stop cleanly."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from lrpilot import __version__, checkpoint
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run import notices
from lrpilot.run.children import Child, Children
from lrpilot.run.cluster import Cluster, abandon_cluster
from lrpilot.run.ending import Ending
from lrpilot.run.journal import Journal
from lrpilot.run.machine import threads_each
from lrpilot.run.merger import Merger, drain
from lrpilot.run.outlook import outlook
from lrpilot.run.plan import Plan, spare_path
from lrpilot.run.progress import Phase, SharedProgress
from lrpilot.run.records import last_run, shareable
from lrpilot.run.start import load_start, take_over_files
from lrpilot.run.state import digest, snapshot
from lrpilot.terminal import StatusLine, clock

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 4.0  # for a worker to finish its decision; killing it loses only that episode
_HOPELESS = 24  # episodes, if all of them diverge


def _is_worker(child: Child) -> bool:
    return child.rank is not None


class Outcome(NamedTuple):
    checkpoint: Path | None = None  # the one to use, if training has changed any
    verdict: dict[str, Any] | None = None
    failure: str | None = None
    interrupted: bool = False  # before a budget was spent
    metrics: Path | None = None


class Run:
    def __init__(
        self,
        plan: Plan,
        model: Any,
        optimizers: Sequence[Optimizer],
        cluster: Cluster,
        started: float,
        line: StatusLine,
    ) -> None:
        self.args = args = dataclasses.replace(plan.args, download=False)  # the parent has done it
        self.model, self.optimizers, self.cluster = model, optimizers, cluster
        self.progress = SharedProgress(args, started)
        self.plan, self.origin = plan, load_start(plan, model, optimizers, self.progress)
        if plan.estimate is not None:
            self.progress.limit_cpu(args, plan.estimate.run_cpu_seconds)
        if not plan.restarted:
            self._drop_spare()
        self.first_rank = sum(cluster.gather(args.workers)[: cluster.rank])
        self.merger = None
        if cluster.size > 1:
            model.load_state_dict(cluster.broadcast(model.state_dict(), cluster.leader))
            self.merger = Merger(cluster, model, self.progress, args.sync_interval)
        start = self._state(finished=False)
        if cluster.leads:
            plan.notes += take_over_files(args, start, self.progress)
        self.journal = Journal(plan, self.progress, line, cluster.leads)
        self.ending = Ending(args, plan, self.journal, start)
        threads = threads_each(args.workers) if args.env in ENV_IDS else 1
        self.children = Children(self.progress, threads, args.max_restarts, args.hang_timeout)
        self.signal: signal.Signals | None = None
        self.saved_at = time.monotonic()

    def _drop_spare(self) -> None:
        with contextlib.suppress(OSError):
            spare_path(self.args).unlink()

    def execute(self, train: Callable[..., None], test: Callable[..., None]) -> Outcome:
        torch.set_num_threads(1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._on_signal)
        signal.signal(signal.SIGTSTP, lambda number, frame: self.children.suspend_with_parent())
        try:
            self._start(train, test)
            while not self._should_stop():
                self._tend()
                if time.monotonic() - self.saved_at > self.args.save_interval:
                    self._save()
            self._stop_workers()
            endless = self.args.endless
            if self.signal == signal.SIGINT and endless and self.ending.has_verdict:
                self.signal = None  # that is how such a run is meant to end
            # Marked at once: whatever befalls the verdict, torchrun must not start the run again.
            finished = not self._cut_short()
            unsaved = self._save(finished)
            if finished and self.cluster.leads:
                self.ending.hold(self.children, self._tend)
                unsaved = self._save(self.ending.verdict.get("outcome") != "diverged")
            self._say_goodbye(unsaved is None)
            if finished and not (self.merger and self.merger.is_alive()):
                self.cluster.part(lambda: self.signal is None and not self.cluster.orphaned)
                self._drop_spare()
        finally:
            self.progress.phase = Phase.QUIT
            self.children.kill()
            self.journal.close()
            if self.merger is not None and self.merger.is_alive():
                abandon_cluster()
        failure, interrupted = self._failure(finished) or unsaved, bool(self.signal) and not endless
        result, verdict = self.ending.result, self.ending.verdict or None
        return Outcome(result, verdict, failure, interrupted, self.args.metrics_path)

    def _failure(self, finished: bool) -> str | None:
        outcome = self.ending.verdict.get("outcome")
        if finished and self.cluster.job is not None and outcome != "diverged":
            return None  # torchrun would take it for a reason to restart
        if outcome in ("failed", "diverged"):
            return self.ending.verdict["message"]
        return self.children.failure or self._lost()

    def _on_signal(self, number: int, frame: object) -> None:
        self.signal = signal.Signals(number)

    def _start(self, train: Callable[..., None], test: Callable[..., None]) -> None:
        args, ranks = self.args, range(self.first_rank, self.first_rank + self.args.workers)
        opening = notices.opening(self.plan, self.origin, ranks)
        self.journal.say("\n".join([*self.plan.notes, opening]))
        start = {"resumed": args.load, "version": __version__, "controller": self.origin}
        start |= {"trainee": args.trainee} if args.env in ENV_IDS else {}
        start |= {"target": self.plan.target} if self.plan.target else {}
        start |= {"estimate": vars(self.plan.estimate)} if self.plan.estimate else {}
        self.journal.record("start", **start, settings=shareable(vars(args)))
        for slot, rank in enumerate(ranks):
            arguments = (rank, args, self.model, self.optimizers[slot % len(self.optimizers)])
            self.children.start(Child(f"Train Agent: {rank}", slot, rank, train, arguments))
        if self.cluster.leads:
            shared = (args, self.model, self.optimizers)
            self.children.start(Child("Test Agent", args.workers, None, test, shared))
        if self.merger is not None:
            self.merger.start()

    def _lost(self) -> str | None:
        return None if self.merger is None else self.merger.error

    def _cut_short(self) -> bool:
        return bool(self.signal or self.children.failure or self._lost())

    def _should_stop(self) -> bool:
        target, score = self.args.target_score, self.journal.last_test.get("reward_mean")
        reached = target is not None and score is not None and score >= target
        voted = self.merger is not None and self.merger.others_stop
        hopeless = self.journal.diverged == self.journal.episodes >= _HOPELESS
        return self._cut_short() or reached or voted or hopeless or self.progress.share_used >= 1

    def _tend(self, stage: str | None = None, end: float | None = None) -> bool:
        """See `ending.Tend`."""

        def wanted(child: Child) -> bool:
            needed = self.progress.phase == Phase.RUN or not _is_worker(child)
            return needed and not self._cut_short()

        if self.cluster.orphaned:
            self.signal = self.signal or signal.SIGHUP
        records = self.children.poll(_POLL_SECONDS, wanted)
        if self.merger is not None and self.cluster.leads:
            records += drain(self.merger.incoming)
        elif self.merger is not None:
            self.merger.outgoing.put(records)
        self.journal.write(records)
        left = None if end is None or end < time.monotonic() else end - time.monotonic()
        if stage is None:
            closing = self.ending.plan()[-1]
            self.progress.reserve(closing * self.progress.has_learned)
            left = self.progress.training_left(self.args.num_envs)
            left = None if left is None else left + closing * self.progress.has_learned
        self.journal.show_progress(stage, left)
        return not self._cut_short()

    def _stop_workers(self) -> None:
        self.progress.phase = Phase.DRAIN
        if self.signal is not None:
            self.journal.say(f"Stopping on {self.signal.name}.", "yellow")
        if self.merger is not None and not self._cut_short():  # else the others are to restart
            self.merger.wants_stop = True
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_worker, self.children.running)) and time.monotonic() < deadline:
            self._tend()
        self.children.kill(_is_worker)
        if self.merger is not None:
            self.merger.stopped = self.merger.wants_stop
            while self.merger.is_alive() and not self._cut_short():
                self._tend()
            self._tend()
            if self.merger.error is not None:
                self.journal.record("event", message=self.merger.error)

    def _state(self, finished: bool) -> dict[str, Any]:
        state = snapshot(self.args, self.model, self.optimizers, self.progress)
        state |= {"unfinished_job": None, "agents": self.cluster.agents}
        return state | {"finished_job" if finished else "unfinished_job": self.cluster.job}

    def _save(self, finished: bool = False) -> str | None:
        """Returns the reason, if the run's own checkpoint could not be written."""
        self.saved_at = time.monotonic()
        try:
            if self.cluster.leads:
                checkpoint.save(self._state(finished), self.args.latest_path)
            elif self.cluster.keeps_spare:
                checkpoint.save(self._state(finished=False), spare_path(self.args))
        except UserError as error:
            self.journal.record("event", message=str(error))
            return str(error) if self.cluster.leads else None
        return None

    def _outlook(self) -> dict[str, str] | None:
        """From the metrics file, which also holds the run's earlier commands."""
        if self.cluster.leads and self.args.env in ENV_IDS and self.ending.result:
            with contextlib.suppress(UserError, OSError):  # a full disk may have left none
                return outlook(last_run(self.args.metrics_path))
        return None

    def _say_goodbye(self, saved: bool) -> None:
        totals, say = self.progress.totals(), self.journal.say
        dropped = f" ({totals['dropped']} more dropped as not finite)" if totals["dropped"] else ""
        say(
            f"{totals['episodes']} episodes and {totals['updates']} updates{dropped} in "
            f"{clock(self.progress.seconds)}."
        )
        ahead = self._outlook()
        self.journal.record("end", outlook=ahead)
        if ahead:
            say(ahead["message"])
        if self.cluster.size > 1:
            say(f"Machine {self.cluster.rank} ends with weights {digest(self.model)}.")
        if not (self.cluster.leads and saved):
            return
        if self.ending.has_verdict and not self.ending.verdict:
            say("No verdict: the run was cut short.")
        recommended = self.ending.verdict.get("outcome") != "worse"
        say(notices.closing(self.plan, self.ending.result, recommended))
