"""How the processes of one machine talk: a shared table of numbers, and a pipe from each child.

Every cell of the table has one writer and every pipe one sender. With no lock to hold, a process
that is killed at any moment blocks nobody.
"""

import enum
import math
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from lrpilot.run.options import FEWEST_EPISODES
from lrpilot.run.settings import Settings

COUNTS = ("episodes", "updates", "steps", "dropped", "cpu_seconds")  # the last are the workers'
_CPU = COUNTS.index("cpu_seconds")
_PHASE, _BEST, _RESERVE = range(3)
_FLUSH_SECONDS = 0.5


class Phase(enum.IntEnum):
    RUN = 0
    DRAIN = 1  # the workers stop
    FINAL_TEST = 2
    QUIT = 3


class SharedProgress:
    """Row 0 of `counts` is what was loaded or came from other machines; row 1 + i is worker i's."""

    def __init__(self, args: Settings, began: float = 0.0, phase: Phase = Phase.RUN) -> None:
        self.began, self.workers = began or time.monotonic(), args.workers
        self.max_seconds = args.max_time or math.inf
        self.max_episodes = args.max_episodes or math.inf
        self.max_cpu_seconds, self.fewest_episodes, self.first_cpu_seconds = math.inf, 0, 0.0
        self.first_episode, self.first_update, self.earlier_seconds = 0, 0, 0.0
        self.memory = torch.zeros(args.workers + 2, len(COUNTS) + 3).double().share_memory_()
        self.__setstate__({})
        self.phase, self.best_score = phase, None

    def __getstate__(self) -> dict[str, Any]:
        """A NumPy view would travel as a copy."""
        return {key: value for key, value in vars(self).items() if type(value) is not np.ndarray}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cells, rows = self.memory.numpy()[0], self.memory.numpy()[1:]
        self.counts = rows[:, : len(COUNTS)]
        # By slot, the test process's last: its latest sign of life, how much it has played of the
        # episodes that it is in, and the seconds that those take.
        self.beats, self.under_way, self.paces = rows[:, len(COUNTS) :].T

    def limit_cpu(self, args: Settings, run_cpu_seconds: float) -> None:
        """Before any child starts: turn a budget in runs of the target into CPU seconds."""
        self.max_cpu_seconds = (args.target_runs or math.inf) * run_cpu_seconds
        self.fewest_episodes = 0 if args.max_target_runs else FEWEST_EPISODES

    def resume(self, state: dict[str, Any], same_budget: bool) -> None:
        """Before any child starts: go on from a checkpoint's counts, and maybe from its budget."""
        self.counts[0] = [state.get(name, 0) for name in COUNTS]
        spent = state["spent"] if same_budget else {"episodes": 0, "seconds": 0.0}
        self.first_episode = state["episodes"] - spent["episodes"]
        self.first_update = state["updates"]
        self.first_cpu_seconds = state.get("cpu_seconds", 0) - spent.get("cpu_seconds", 0)
        self.began -= spent["seconds"]
        self.earlier_seconds = state.get("seconds", 0.0) - spent["seconds"]

    def totals(self) -> dict[str, Any]:
        *counts, cpu = self.counts.sum(axis=0).tolist()
        return dict(zip(COUNTS, [*map(int, counts), round(cpu, 3)], strict=True))

    @property
    def has_learned(self) -> bool:
        """Whether this command has changed the weights."""
        return self.totals()["updates"] > self.first_update

    def spent(self) -> dict[str, Any]:
        """What counts against the budgets."""
        episodes = int(self.counts[:, 0].sum()) - self.first_episode
        cpu = float(self.counts[:, _CPU].sum()) - self.first_cpu_seconds
        return {"episodes": episodes, "seconds": time.monotonic() - self.began, "cpu_seconds": cpu}

    @property
    def seconds(self) -> float:
        """Over all the resumes of the run."""
        return self.spent()["seconds"] + self.earlier_seconds

    @property
    def share_used(self) -> float:
        """The share that is used of whichever budget runs out first."""
        return self._used(self.cells[_RESERVE])

    @property
    def exhausted(self) -> bool:
        """Whether a budget is spent, reserve and all. Unlike a share, this never goes back."""
        return self._used(0.0) >= 1

    def _used(self, reserve: float) -> float:
        spent, seconds = self.spent(), max(self.max_seconds - float(reserve), 1e-9)
        shares = spent["episodes"] / self.max_episodes, spent["seconds"] / seconds
        return min(1.0, max(*shares, self._cpu_used(spent)))

    def _cpu_used(self, spent: dict[str, Any]) -> float:
        share = spent["cpu_seconds"] / self.max_cpu_seconds
        return (
            min(share, spent["episodes"] / self.fewest_episodes) if self.fewest_episodes else share
        )

    def reserve(self, seconds: float) -> None:
        """Keep this much of the time budget for what follows the training."""
        self.cells[_RESERVE] = seconds

    @property
    def pace(self) -> float | None:
        """Seconds of one worker's episodes, once there is something to go by."""
        known = [float(pace) for pace in self.paces[:-1] if pace]
        return sum(known) / len(known) if known else None

    def training_left(self, at_once: int) -> float | None:
        """Seconds, if they can be told. `at_once` is the number of a worker's environments."""
        spent = self.spent()
        left = self.max_seconds - self.cells[_RESERVE] - spent["seconds"]
        if self.pace:
            rounds = (self.max_episodes - spent["episodes"]) / at_once - self.under_way[:-1].sum()
            left = min(left, rounds * self.pace / self.workers)
        if (used := self._cpu_used(spent)) > 0.05:
            left = min(left, spent["seconds"] * (1 / used - 1))
        return max(float(left), 0.0) if math.isfinite(left) else None

    @property
    def phase(self) -> Phase:
        return Phase(int(self.cells[_PHASE]))

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self.cells[_PHASE] = phase

    @property
    def best_score(self) -> float | None:
        return None if math.isnan(self.cells[_BEST]) else float(self.cells[_BEST])

    @best_score.setter
    def best_score(self, score: float | None) -> None:
        self.cells[_BEST] = math.nan if score is None else score

    def stamp(self, kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """A record of the metrics file."""
        return {"kind": kind, "time": round(self.seconds, 3), **self.totals(), **values}


class Reporter:
    """A child's end. `slot` is its place on this machine; `rank` is its name in the whole run."""

    def __init__(
        self, progress: SharedProgress, slot: int = 0, rank: int | None = 0, pipe: Any = None
    ) -> None:
        self.progress, self.slot, self.rank, self.pipe = progress, slot, rank, pipe
        self.outbox: list[dict[str, Any]] = []
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.flushed, self.drops = time.monotonic(), 0
        self.began: float | None = None  # when its first decision had been made
        self.played = self.share = self.cpu_seconds = 0.0

    def beat(self) -> Phase:
        """Show that this process is alive, and learn what is wanted of it."""
        now, beats = time.monotonic(), self.progress.beats
        # Until the first decision, the parent's allowance for starting stands.
        beats[self.slot] = max(now, beats[self.slot]) if self.began is None else now
        if self.rank is not None:
            earlier, self.cpu_seconds = self.cpu_seconds, time.process_time()
            self.count("cpu_seconds", self.cpu_seconds - earlier)
        if (self.outbox or self.metrics) and now - self.flushed > _FLUSH_SECONDS:
            self.flush()
        return self.progress.phase

    def decided(self, share: float) -> None:
        """`share` is how much of the current episodes has been played; 0 where that is unknown."""
        now = time.monotonic()
        if self.began is None:
            self.began = self.progress.beats[self.slot] = now
        else:
            self.played += share - self.share if share >= self.share else share
        self.share = self.progress.under_way[self.slot] = share % 1
        if self.played > 0.1:
            self.progress.paces[self.slot] = (now - self.began) / self.played

    def keep_training(self) -> bool:
        return self.beat() == Phase.RUN and not self.progress.exhausted

    def count(self, name: str, amount: float = 1) -> None:
        self.progress.counts[1 + self.slot, COUNTS.index(name)] += amount

    def episode(self, record: dict[str, float]) -> None:
        self.count("episodes")
        self.outbox.append(self.progress.stamp("episode", {"rank": self.rank, **record}))

    def update(self, metrics: dict[str, float]) -> None:
        self.count("updates")
        for name, value in metrics.items():
            self.metrics[name].append(value)

    def dropped(self) -> None:
        self.count("dropped")
        self.drops += 1
        if self.drops.bit_count() == 1:  # the 1st, 2nd, 4th...: a flood would hide everything else
            self.event(
                f"Train Agent: {self.rank} dropped an update whose gradient was not finite "
                f"({self.drops} so far). Look for NaN in the observations or rewards."
            )

    def event(self, message: str) -> None:
        self.send("event", {"rank": self.rank, "message": message})

    def send(self, kind: str, values: dict[str, Any]) -> None:
        self.outbox.append(self.progress.stamp(kind, values))
        self.flush()

    def flush(self) -> None:
        if self.metrics:
            means = {name: sum(values) / len(values) for name, values in self.metrics.items()}
            own = {"rank": self.rank, "count": max(map(len, self.metrics.values()))}
            self.outbox.append(self.progress.stamp("update", own | means))
        if self.pipe is not None and self.outbox:
            self.pipe.send(self.outbox)
        self.outbox, self.flushed = [], time.monotonic()
        self.metrics.clear()
