"""The parent's loop: start the children, watch the budget, save, and stop cleanly."""

import contextlib
import dataclasses
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lrpilot import checkpoint
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run.children import Child, Children
from lrpilot.run.cluster import Cluster, abandon_cluster
from lrpilot.run.journal import Journal
from lrpilot.run.machine import cores
from lrpilot.run.merger import Merger, drain
from lrpilot.run.plan import Plan, spare_path
from lrpilot.run.progress import Phase, SharedProgress
from lrpilot.run.state import digest, restore, same_test, snapshot, stored_settings
from lrpilot.terminal import clock

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 4.0  # for a worker to finish its decision; killing it loses only that episode


def _is_worker(child: Child) -> bool:
    return child.rank is not None


class Run:
    def __init__(
        self,
        plan: Plan,
        model: Any,
        optimizers: Sequence[Optimizer],
        cluster: Cluster,
        started: float,
    ) -> None:
        self.args = args = dataclasses.replace(plan.args, download=False)  # the parent has done it
        self.model, self.optimizers, self.cluster = model, optimizers, cluster
        self.board = SharedProgress(args, started)
        self.origin = self._load(plan)
        if not plan.restarted:
            self._drop_spare()
        self.first_rank = sum(cluster.gather(args.workers)[: cluster.rank])
        self.merger = None
        if cluster.size > 1:
            model.load_state_dict(cluster.broadcast(model.state_dict(), cluster.leader))
            self.merger = Merger(cluster, model, self.board, args.sync_interval)
        if cluster.leads:
            self._take_over_files(plan)
        self.journal = Journal(args, self.board, stored_settings(args), cluster.leads)
        # The test process takes a share too: more threads than cores spin against each other.
        threads = max(1, cores() // (args.workers + 1)) if args.env in ENV_IDS else 1
        self.children = Children(self.board, threads, args.max_restarts, args.hang_timeout)
        self.signal: signal.Signals | None = None
        self.saved_at = time.monotonic()

    def _load(self, plan: Plan) -> str:
        args, origin = self.args, "from scratch"
        if args.fine_tunes:
            restore(checkpoint.load(checkpoint.SHIPPED), self.model, [])
            origin = "fine-tuning the shipped controller"
        if plan.loaded is not None and args.load:
            restore(plan.loaded, self.model, self.optimizers)
            self.board.resume(plan.loaded, same_budget=plan.restarted)
            origin = f"resuming after {plan.loaded['episodes']} episodes"
        elif plan.loaded is not None:
            normaliser = checkpoint.actor_of(plan.loaded).normaliser
            if normaliser.rows.shape[1:] != self.model.actor.normaliser.rows.shape[1:]:
                raise UserError(f"{args.load_path} has other observations. Drop --load-rms-data.")
            self.model.actor.normaliser.load_state_dict(normaliser.state_dict())
        return origin

    def _take_over_files(self, plan: Plan) -> None:
        """The best file, not the latest, knows the best score: it may be the newer of the two."""
        args, source = self.args, self.args.load_path.with_name(self.args.best_path.name)
        best = checkpoint.load(source) if args.load and source.exists() else None
        if args.overwrite and not (args.load and source.resolve() == args.best_path.resolve()):
            for path in (args.best_path, args.log_path, args.metrics_path):
                path.unlink(missing_ok=True)
        if best is not None:
            self.board.best_score = best.get("best_score") if same_test(best, args) else None
            if not args.best_path.exists():
                checkpoint.save(best, args.best_path)
        checkpoint.save(self._state(finished=False), args.latest_path)

    def _drop_spare(self) -> None:
        with contextlib.suppress(OSError):
            spare_path(self.args).unlink()

    def execute(self, train: Callable[..., None], test: Callable[..., None]) -> int:
        """Returns the exit status."""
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
            saved = self._save()
            if self.cluster.leads and not self._cut_short():
                self.journal.say("Running the final test.")
                self.board.phase = Phase.FINAL_TEST
                while self.children.running and not self._cut_short():
                    self._tend()
                saved = self._save(finished=not self.children.gave_up)
            if not self._cut_short():
                self._drop_spare()
            self._say_goodbye(saved)
        finally:
            self.board.phase = Phase.QUIT
            self.children.kill()
            self.journal.close()
            if self.merger is not None and self.merger.is_alive():
                abandon_cluster()
        return int(self.children.gave_up or self._lost() or not saved)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signal = signal.Signals(number)

    def _start(self, train: Callable[..., None], test: Callable[..., None]) -> None:
        args, ranks = self.args, range(self.first_rank, self.first_rank + self.args.workers)
        task = "the task family" if args.family else f"{args.architecture} on {args.dataset}"
        gpus = sorted({args.gpu_of(rank) for rank in ranks})
        places = ", ".join("the CPU" if gpu < 0 else f"GPU {gpu}" for gpu in gpus)
        limits = [f"{args.max_episodes} episodes"] if args.max_episodes else []
        limits += [f"{args.max_time:g} s"] if args.max_time not in (None, math.inf) else []
        self.journal.say(
            f"Training on {args.env}{f' ({task})' * (args.env in ENV_IDS)}, {self.origin}.\n"
            f"{args.workers} worker{'s' * (args.workers > 1)} on {places}, for "
            f"{' or '.join(limits) or 'as long as you like'}. Ctrl-C stops and saves."
        )
        start = {"resumed": args.load, "settings": stored_settings(args)}
        self.journal.write([self.board.stamp("start", start)])
        for slot, rank in enumerate(ranks):
            arguments = (rank, args, self.model, self.optimizers[slot % len(self.optimizers)])
            self.children.start(Child(f"Train Agent: {rank}", slot, rank, train, arguments))
        if self.cluster.leads:
            shared = (args, self.model, self.optimizers)
            self.children.start(Child("Test Agent", args.workers, None, test, shared))
        if self.merger is not None:
            self.merger.start()

    def _lost(self) -> bool:
        return self.merger is not None and self.merger.error is not None

    def _cut_short(self) -> bool:
        return self.signal is not None or self.children.gave_up or self._lost()

    def _should_stop(self) -> bool:
        target, score = self.args.target_score, self.journal.last_test.get("reward_mean")
        reached = target is not None and score is not None and score >= target
        voted = self.merger is not None and self.merger.others_stop
        return self._cut_short() or reached or voted or self.board.progress >= 1

    def _tend(self) -> None:
        def wanted(child: Child) -> bool:
            needed = self.board.phase == Phase.RUN or not _is_worker(child)
            return needed and not self._cut_short()

        if self.cluster.orphaned:
            self.signal = self.signal or signal.SIGHUP
        records = self.children.poll(_POLL_SECONDS, wanted)
        if self.merger is not None and self.cluster.leads:
            records += drain(self.merger.incoming)
        elif self.merger is not None:
            self.merger.outgoing.put(records)
        self.journal.write(records)
        self.journal.show_progress()

    def _stop_workers(self) -> None:
        self.board.phase = Phase.DRAIN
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
                self.journal.write([self.board.stamp("event", {"message": self.merger.error})])

    def _state(self, finished: bool) -> dict[str, Any]:
        job = {"unfinished_job": None if finished else self.cluster.job}
        state = snapshot(self.args, self.model, self.optimizers, self.board)
        return state | job | {"agents": self.cluster.agents}

    def _save(self, finished: bool = False) -> bool:
        """Returns False if the run's own checkpoint could not be written."""
        self.saved_at = time.monotonic()
        try:
            if self.cluster.leads:
                checkpoint.save(self._state(finished), self.args.latest_path)
            elif self.cluster.keeps_spare:
                checkpoint.save(self._state(finished), spare_path(self.args))
        except UserError as error:
            self.journal.write([self.board.stamp("event", {"message": str(error)})])
            return not self.cluster.leads
        return True

    def _say_goodbye(self, saved: bool) -> None:
        args, totals, say = self.args, self.board.totals(), self.journal.say
        dropped = f" ({totals['dropped']} more dropped as not finite)" if totals["dropped"] else ""
        say(
            f"{totals['episodes']} episodes and {totals['updates']} updates{dropped} in "
            f"{clock(self.board.seconds)}."
        )
        if self.cluster.size > 1:
            say(f"Machine {self.cluster.rank} ends with weights {digest(self.model)}.")
        if not (self.cluster.leads and saved):
            return
        files = {"latest": args.latest_path, "best": args.best_path}
        files |= {"log": args.log_path, "metrics": args.metrics_path}
        say("Wrote\n" + "\n".join(f"  {k:8}{path}" for k, path in files.items() if path.exists()))
        installed = "LRPILOT_COMMAND" in os.environ
        test = (
            "lrpilot test" if installed else f"python {sys.argv[0].removesuffix('main.py')}test.py"
        )
        best = str(args.best_path if args.best_path.exists() else args.latest_path)
        steps = {
            "test": f"{test} {shlex.quote(best)}",
            "draw": f"{'' if installed else 'python -m '}lrpilot report "
            + shlex.quote(str(args.metrics_path)),
            "resume": "the same command with --load",
        }
        if args.env in ENV_IDS:
            steps["use"] = f"PilotLR(optimizer, total_steps=n, checkpoint={best!r})"
        say("Next\n" + "\n".join(f"  {name:8}{command}" for name, command in steps.items()))
