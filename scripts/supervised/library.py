"""Sweeps of the family's tasks, made in parallel and kept in a folder."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrpilot.checkpoint import build_actor
from lrpilot.control.actor import Actor
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.family.draw import draw_task
from lrpilot.tasks.fingerprint import digest
from scripts.supervised.sweep import Sweep, practise, sweep

# A controller is reported on the first of these, and fitted to seeds from the second on.
REPORTED_SEEDS = range(10_000, 10_100)
FIRST_FITTED_SEED = REPORTED_SEEDS.stop
_DECIDING_CODE = (
    "lrpilot/tasks/family/*.py",
    "scripts/supervised/sweep.py",
    "lrpilot/control/*.py",
)
_TYPES = {"targets": float, "losses": float, "levels": np.float32, "observations": np.float32}
_RUN_FIELDS = ("levels", "observations")


def _listed(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {n: a.astype(float).round(7 if n == "losses" else 4).tolist() for n, a in arrays.items()}


def _record(seed: int, download: bool) -> dict[str, Any]:
    return _listed(vars(sweep(draw_task(seed, download=download), seed)))


def _practice(seed: int, download: bool, spec: dict[str, Any], weights: Any) -> dict[str, Any]:
    actor = build_actor(spec, {name: torch.from_numpy(w) for name, w in weights.items()})
    levels, observations = practise(draw_task(seed, download=download), seed, actor)
    return _listed({"levels": levels, "observations": observations})


def _code() -> list[bytes]:
    package = Path(__file__).parents[2]
    return [path.read_bytes() for glob in _DECIDING_CODE for path in sorted(package.glob(glob))]


def family_sweeps(seeds: Sequence[int], folder: Path, download: bool = False) -> list[Sweep]:
    """Makes those that the folder lacks, or has from another family or other features."""
    code, wanted = _code(), [(seed, download) for seed in seeds]
    jobs: Any = {digest([code, *job]): functools.partial(_record, *job) for job in wanted}
    return [
        Sweep(**{name: np.array(record[name], kind) for name, kind in _TYPES.items()})
        for record in Store(folder / "sweeps.jsonl").fill(jobs, cores(), "sweeps")
    ]


def practice_runs(
    sweeps: dict[int, Sweep], actor: Actor, folder: Path, download: bool = False
) -> list[Sweep]:
    """Each seed's sweep, with the actor's own runs of that task in place of its runs."""
    weights = {name: tensor.numpy() for name, tensor in actor.state_dict().items()}
    content = digest([_code(), download, *(array.tobytes() for array in weights.values())])
    run = functools.partial(_practice, download=download, spec=actor.spec.stored(), weights=weights)
    jobs: Any = {digest([content, seed]): functools.partial(run, seed) for seed in sweeps}
    records = Store(folder / "practice.jsonl").fill(jobs, cores(), "practice runs")
    return [
        Sweep(swept.targets, swept.losses, *(np.array(record[n], np.float32) for n in _RUN_FIELDS))
        for swept, record in zip(sweeps.values(), records, strict=True)
    ]
