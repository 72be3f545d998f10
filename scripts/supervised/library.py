"""Sweeps of the family's tasks, made in parallel and kept in a folder."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrpilot.checkpoint import build_actor
from lrpilot.control.actor import Actor
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.family.draw import draw_task, with_pilot
from lrpilot.tasks.fingerprint import digest
from lrpilot.tasks.tensors import TensorTask
from scripts.supervised.sweep import Sweep, practise, sweep

# A controller is reported on the first of these, and fitted to seeds from the second on.
REPORTED_SEEDS = range(10_000, 10_100)
FIRST_FITTED_SEED = REPORTED_SEEDS.stop
KINDS = ("all", "tables", "unusual", "repeating")
_DECIDING_CODE = (
    "lrpilot/tasks/family/*.py",
    "scripts/supervised/sweep.py",
    "lrpilot/control/*.py",
    "lrpilot/optim/*.py",
)
_TYPES = {"targets": float, "losses": float, "levels": np.float32, "observations": np.float32}
_RUN_FIELDS = ("levels", "observations")


def _listed(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {n: a.astype(float).round(7 if n == "losses" else 4).tolist() for n, a in arrays.items()}


def _kinds(task: TensorTask) -> set[str]:
    """Among `KINDS`."""
    unusual = task.name.startswith(("sines", "constants", "toy")) or getattr(task, "hover", 0)
    repeats = task.steps > 3 * (task.steps_per_epoch or math.inf)
    flags = (True, task.name.startswith("table"), unusual, repeats)
    return set(itertools.compress(KINDS, flags))


def _packed(actor: Actor) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    return actor.spec.stored(), {name: t.numpy() for name, t in actor.state_dict().items()}


def _unpacked(spec: dict[str, Any], weights: dict[str, np.ndarray]) -> Actor:
    return build_actor(spec, {name: torch.from_numpy(w) for name, w in weights.items()})


@dataclass(frozen=True)
class Family:
    """Runs that the folder lacks, or has from another family or other features, are made."""

    folder: Path
    download: bool = False
    pilot: bool = False
    swept: tuple[str, ...] = KINDS

    def _task(self, seed: int) -> TensorTask:
        task = draw_task(seed, download=self.download)
        return with_pilot(task) if self.pilot else task

    def _sweep(self, teacher: Any, seed: int) -> dict[str, Any]:
        task, actor = self._task(seed), teacher and _unpacked(*teacher)
        if actor and _kinds(task).isdisjoint(self.swept):
            return self._practise(teacher, seed, task) | {"targets": [], "losses": []}
        return _listed(vars(sweep(task, seed, actor)))

    def _practise(self, actor: Any, seed: int, task: TensorTask | None = None) -> dict[str, Any]:
        levels, observations = practise(task or self._task(seed), seed, _unpacked(*actor))
        return _listed({"levels": levels, "observations": observations})

    def _records(self, name: str, job: Any, seeds: Iterable[int], actor: Actor | None) -> Any:
        root, packed = Path(__file__).parents[2], actor and _packed(actor)
        code = [path.read_bytes() for glob in _DECIDING_CODE for path in sorted(root.glob(glob))]
        weights = [array.tobytes() for array in packed[1].values()] if packed else []
        content = digest([code, self.download, self.pilot, self.swept, *weights])
        jobs: Any = {digest([content, s]): functools.partial(job, packed, s) for s in seeds}
        return Store(self.folder / f"{name}.jsonl").fill(jobs, cores(), name)

    def sweeps(self, seeds: Iterable[int], teacher: Actor | None = None) -> list[Sweep]:
        """A `teacher` sets all but the level. Tasks that are not `swept` get its runs."""
        return [
            Sweep(**{name: np.array(record[name], kind) for name, kind in _TYPES.items()})
            for record in self._records("sweeps", self._sweep, seeds, teacher)
        ]

    def practice(self, sweeps: dict[int, Sweep], actor: Actor) -> list[Sweep]:
        """Each seed's sweep, with the actor's own runs of that task in place of its runs."""
        records = self._records("practice", self._practise, sweeps, actor)
        return [
            Sweep(old.targets, old.losses, *(np.array(record[n], np.float32) for n in _RUN_FIELDS))
            for old, record in zip(sweeps.values(), records, strict=True)
        ]
