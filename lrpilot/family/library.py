"""Sweeps of the family's tasks, made in parallel and kept in a folder."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrpilot.family.sweep import Sweep, sweep
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.family.draw import draw_task
from lrpilot.tasks.family.everyday import draw_everyday_task
from lrpilot.tasks.fingerprint import digest

# A controller is reported on the first of these, and fitted to seeds from the second on.
REPORTED_SEEDS = range(10_000, 10_100)
FIRST_FITTED_SEED = REPORTED_SEEDS.stop
_DECIDING_CODE = (
    "tasks/family/*.py",
    "family/sweep.py",
    *(f"control/{name}.py" for name in ("features", "circumstances", "rules", "all_controls")),
)
_TYPES = {"targets": float, "losses": float, "levels": np.float32, "observations": np.float32}


def _record(seed: int, controls: str, download: bool) -> dict[str, Any]:
    wide = functools.partial(draw_everyday_task, download=download)
    task = (wide if controls == "all" else draw_task)(seed, torch.device("cpu"))
    found = sweep(task, seed, controls)
    return {
        name: array.astype(float).round(7 if name == "losses" else 4).tolist()
        for name, array in vars(found).items()
    }


def family_sweeps(
    seeds: Sequence[int], folder: Path, controls: str = "level", download: bool = False
) -> list[Sweep]:
    """Makes those that the folder lacks, or has from another family or other features."""
    package = Path(__file__).parent.parent
    code = [path.read_bytes() for glob in _DECIDING_CODE for path in sorted(package.glob(glob))]
    wanted = [(seed, controls, download) for seed in seeds]
    jobs: Any = {digest([code, *job]): functools.partial(_record, *job) for job in wanted}
    return [
        Sweep(**{name: np.array(record[name], kind) for name, kind in _TYPES.items()})
        for record in Store(folder / "sweeps.jsonl").fill(jobs, cores(), "sweeps")
    ]
