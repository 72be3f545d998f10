"""Sweeps of the family's tasks, made in parallel and kept in a folder, one file a seed."""

import io
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch

from lrpilot.family.draw import draw_task
from lrpilot.family.sweep import Sweep, sweep
from lrpilot.files import write_atomically
from lrpilot.run.children import become_child
from lrpilot.run.machine import cores
from lrpilot.terminal import StatusLine

# A controller is reported on the first of these, and fitted to seeds from the second on.
REPORTED_SEEDS = range(10_000, 10_100)
FIRST_FITTED_SEED = REPORTED_SEEDS.stop


def _record(seed: int, path: Path) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **vars(sweep(draw_task(seed, torch.device("cpu")), seed)))
    write_atomically(path, buffer.getvalue())


def _read(path: Path) -> Sweep:
    with np.load(path) as file:
        return Sweep(file["targets"], file["losses"], file["levels"], file["observations"])


def family_sweeps(seeds: Sequence[int], folder: Path) -> list[Sweep]:
    """Makes those that the folder lacks. Empty it after a change to the family or the features."""
    paths = {seed: folder / f"{seed}.npz" for seed in seeds}
    missing = {seed: path for seed, path in paths.items() if not path.exists()}
    line, context = StatusLine(), multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(cores(), context, become_child, (1,))
    try:
        jobs = [pool.submit(_record, seed, path) for seed, path in missing.items()]
        for count, job in enumerate(as_completed(jobs), len(paths) - len(missing) + 1):
            job.result()
            line.show([(f"{count}/{len(paths)} sweeps", "cyan")])
    finally:
        line.clear()
        pool.shutdown(wait=False, cancel_futures=True)
        for child in multiprocessing.active_children():
            child.kill()
    return [_read(path) for path in paths.values()]
