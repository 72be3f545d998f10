"""Does the runs of a comparison that are not stored yet, and widens its sweeps."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lrpilot.commands.compare.entrants import Entrant
from lrpilot.commands.compare.keys import entrant_key, task_keys
from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.settings import Job
from lrpilot.run.jobs import Record, Store
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.blame import blamed_on
from lrpilot.tasks.fingerprint import digest
from lrpilot.tasks.making import with_adamw_for_pilot

# For each rate, rising, its runs in the order of the seeds. What is not swept has the rate None.
Sweep = dict[Any, list[Record]]
ADAM_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SGD_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)
_MOST_ADDED = 12  # rates, to one sweep
_CURVE_POINTS = 100


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@functools.cache
def tested_task(job: Job) -> BaseTask:
    """Built once in each worker."""
    return with_adamw_for_pilot(job.build()).with_test()


def run_once(job: Job, entrant: Entrant, rate: float | None, seed: int) -> Record:
    """A score is the task's objective, and None where the run diverged."""
    task, began = tested_task(job), time.perf_counter()
    path = entrant.controller and entrant.controller.path
    offered = {"rate": rate, "checkpoint": path, "seed": seed}
    keywords = {name: offered[name] for name in entrant.kind.takes}
    with blamed_on(f"{entrant.label}, on seed {seed}"):
        make_method = functools.partial(entrant.kind.build, task, **keywords)
        run = train(task, seed, make_method, task.validations)
        val, test = task.score(run.model, "val"), task.score(run.model, "test")
    parts = np.array_split(np.arange(task.steps), min(_CURVE_POINTS, task.steps))
    return {
        "method": entrant.method,
        "rate": rate,
        "seed": seed,
        "val_loss": _finite(val.loss),
        "test_loss": _finite(test.loss),
        # Weights that are all NaN still have an accuracy.
        "val_score": _finite(val.objective) if math.isfinite(val.loss) else None,
        "test_score": _finite(test.objective) if math.isfinite(test.loss) else None,
        "test_accuracy": test.accuracy,
        "seconds": round(time.perf_counter() - began, 2),
        "steps": [int(part[-1]) + 1 for part in parts],
        "train_losses": [_finite(sum(run.losses[i] for i in part) / len(part)) for part in parts],
        "rates": [_finite(run.rates[part[-1]]) for part in parts],
    }


def best_rate(sweep: Sweep, maximize: bool) -> Any:
    """By validation data alone. The loss breaks the ties of a coarse metric."""

    def badness(rate: Any) -> tuple[float, ...]:
        finished = [run for run in sweep[rate] if run["val_score"] is not None]
        if not finished:
            return (0,)
        score, loss = (statistics.fmean(r[k] for r in finished) for k in ("val_score", "val_loss"))
        return -len(finished), -score if maximize else score, loss

    return min(sweep, key=badness)


def rate_beyond(sweep: Sweep, maximize: bool) -> float | None:
    """The rate to try next, if the best is at an edge. A single rate is no sweep."""
    rates, best = list(sweep), best_rate(sweep, maximize)
    if len(rates) < 2 or best not in (rates[0], rates[-1]):
        return None
    edge, inner, *rest = rates if best == rates[0] else rates[::-1]
    # The step before the last one carries on a grid such as 1, 3, 10, 30.
    step = inner / rest[0] if rest else edge / inner
    step = min(max(step, 1.5), 10) if step > 1 else max(min(step, 1 / 1.5), 0.1)
    return float(f"{edge * step:.3g}")


class Race:
    """Every entrant on the same seeds. `task` is the one that `job` builds, with a test."""

    def __init__(
        self,
        job: Job,
        task: BaseTask,
        entrants: Sequence[Entrant],
        seeds: Sequence[int],
        rates: Sequence[float] | None = None,
    ) -> None:
        self.job, self.maximize = job, task.maximize
        self.rates = sorted(set(rates or (ADAM_RATES if task.traits.adaptive else SGD_RATES)))
        self.entrants = {entrant: entrant_key(entrant) for entrant in entrants}
        with blamed_on(task.name):
            self.seeds = task_keys(task, seeds)

    def _keys(self, entrant: Entrant, rate: float | None) -> dict[int, str]:
        return {s: digest([key, self.entrants[entrant], rate]) for s, key in self.seeds.items()}

    def _sweep(self, store: Store, entrant: Entrant) -> Sweep:
        """As wide as the stored runs call for. A run that is missing is an empty record."""
        rates: list[Any] = self.rates if "rate" in entrant.kind.takes else [None]
        while True:
            sweep = {
                rate: [store.results.get(key, {}) for key in self._keys(entrant, rate).values()]
                for rate in rates
            }
            may_widen = all(map(all, sweep.values())) and len(rates) < len(self.rates) + _MOST_ADDED
            if not may_widen or (beyond := rate_beyond(sweep, self.maximize)) is None:
                return sweep
            rates = sorted([*rates, beyond])

    def plan(self, store: Store) -> dict[str, Callable[[], Record]]:
        return {
            key: functools.partial(run_once, self.job, entrant, rate, seed)
            for entrant in self.entrants
            for rate in self._sweep(store, entrant)
            for seed, key in self._keys(entrant, rate).items()
        }

    def run(self, store: Store, workers: int) -> dict[Entrant, Sweep]:
        store.follow(functools.partial(self.plan, store), workers, "runs")
        return {entrant: self._sweep(store, entrant) for entrant in self.entrants}
