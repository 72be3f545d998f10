"""Plans the runs, does those that are missing in parallel, and writes the results."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import json
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from lrpilot import checkpoint
from lrpilot.compare import settings
from lrpilot.compare.plots import curves_figure, sweep_figure
from lrpilot.compare.runner import run_once
from lrpilot.compare.settings import CONTROLLERS, METHODS, PACKAGES, Comparison, Job
from lrpilot.compare.summary import summarise, table
from lrpilot.envs import ENV_IDS
from lrpilot.envs.options import TaskOptions
from lrpilot.errors import UserError, refuse
from lrpilot.fields import bad_values, take
from lrpilot.files import append_lines, claim_folder, read_records, write_atomically
from lrpilot.flags import FlagParser
from lrpilot.plotting import render
from lrpilot.run.children import become_child
from lrpilot.run.machine import cores, default_workers
from lrpilot.terminal import StatusLine, clock

_INSTALL = 'Run `pip install ".[baselines]"` in the checkout.'
_KEY = ("method", "rate", "seed", "controller")


def _methods(comparison: Comparison) -> list[str]:
    missing = [name for name, package in PACKAGES.items() if not importlib.util.find_spec(package)]
    if comparison.methods is not None:
        refuse(
            [
                f"{name} is not installed. {_INSTALL}"
                for name in missing
                if name in comparison.methods
            ]
        )
        return list(dict.fromkeys(comparison.methods))
    if missing:
        print(f"Leaving out what is not installed: {', '.join(missing)}. {_INSTALL}")
    return [name for name in METHODS if name not in missing]


def _plan(job: Job, comparison: Comparison) -> list[dict[str, Any]]:
    methods, digest = _methods(comparison), None
    if set(methods) & set(CONTROLLERS):
        path = Path(job.checkpoint or checkpoint.SHIPPED)
        if (env := checkpoint.load(path)["settings"]["env"]) not in ENV_IDS:
            raise UserError(f"{path} was trained on {env}; use one of {ENV_IDS}.")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    default = settings.ADAM_RATES if job.build().optimizer.adaptive else settings.SGD_RATES
    first = comparison.built_with[:1]
    rates = {"pilot": comparison.built_with, "untrained": first, "replay": first, "prodigy": (1.0,)}
    return [
        dict(
            zip(_KEY, (method, rate, seed, digest if method in CONTROLLERS else None), strict=True)
        )
        for seed in range(comparison.first_seed, comparison.first_seed + comparison.seeds)
        for method in methods
        for rate in dict.fromkeys(rates.get(method, comparison.rates or default))
    ]


def _earlier_runs(path: Path, identity: dict[str, Any], overwrite: bool) -> list[dict[str, Any]]:
    """The first line of the file says which task its runs are of."""
    records = read_records(path) if path.exists() and not overwrite else []
    if not records:
        write_atomically(path, (json.dumps(identity) + "\n").encode())
    elif changed := [key for key in identity if records[0].get(key) != identity[key]]:
        raise UserError(
            f"{path.parent} holds a comparison with another {', '.join(changed)}. Choose another "
            "--out, or add --overwrite."
        )
    return records[1:]


def _start_worker(threads: int) -> None:
    become_child(threads)
    torch.backends.cudnn.deterministic = True  # or seeds would not pair runs


def _run_all(job: Job, todo: list[dict[str, Any]], workers: int) -> Iterator[dict[str, Any]]:
    context, threads = multiprocessing.get_context("spawn"), max(1, cores() // workers)
    pool = ProcessPoolExecutor(min(workers, len(todo)), context, _start_worker, (threads,))
    try:
        runs = {pool.submit(run_once, job, r["method"], r["rate"], r["seed"]): r for r in todo}
        for future in as_completed(runs):
            yield runs[future] | future.result()
    except BrokenProcessPool as error:
        raise UserError(
            "A worker died, perhaps for lack of memory. The finished runs are kept: repeat the "
            "command, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in multiprocessing.active_children():
            child.kill()


def _write_results(out: Path, title: str, identity: dict[str, Any], runs: list[dict]) -> None:
    rows, seeds = summarise(runs), len({run["seed"] for run in runs})
    text = (
        f"{title}, {seeds} paired seed{'s' * (seeds > 1)}\n\n{table(rows)}\n\n"
        "Rates are chosen on validation data. The ratio is to the swept warm-up and linear decay.\n"
        + "(edge): the best rate is the sweep's first or last; widen --rates.\n"
        * any(row["at_edge"] for row in rows)
    )
    results = {"task": title, "settings": identity, "rows": rows, "runs": runs}
    files = {
        "table.md": text.encode(),
        "results.json": json.dumps(results, indent=1).encode(),
        "sweep.png": render(sweep_figure(title, runs, rows), "png"),
        "curves.png": render(curves_figure(title, runs, rows), "png"),
    }
    for name, content in files.items():
        write_atomically(out / name, content)
    print(f"\n{text}\nWrote {', '.join(files)} in {out}")


def main() -> None:
    description = "Run a controller once beside schedules that are each swept over rates."
    given, problems = FlagParser(description, TaskOptions, Job, Comparison).read()
    job, comparison = take(Job, given), take(Comparison, given)
    refuse(problems + bad_values(job) + bad_values(comparison))
    task, plan, out = job.build(), _plan(job, comparison), Path(comparison.out)
    job = dataclasses.replace(job, download=False)
    identity = {k: v for k, v in vars(job).items() if k not in ("checkpoint", "download")}
    title = f"{task.name}, {task.optimizer.name}, {task.steps} steps of {task.batch_size}"

    with claim_folder(out / ".lock", "--out"):
        earlier = _earlier_runs(out / "runs.jsonl", identity, comparison.overwrite)
        done = {tuple(run.get(key) for key in _KEY): run for run in earlier}
        runs = [done[key] for run in plan if (key := tuple(run.values())) in done]
        todo = [run for run in plan if tuple(run.values()) not in done]
        workers = comparison.workers or default_workers([0 if task.device.type == "cuda" else -1])
        line, began = StatusLine(), time.monotonic()
        line.say(f"{title}: {len(plan)} runs, {len(runs)} of them done before.")
        if todo:
            with contextlib.closing(_run_all(job, todo, workers)) as results:  # type: ignore[type-var]
                for count, run in enumerate(results, 1):
                    runs.append(run)
                    append_lines(out / "runs.jsonl", json.dumps(run) + "\n")
                    left = (time.monotonic() - began) * (len(todo) / count - 1)
                    line.show(
                        [
                            (f"{len(runs)}/{len(plan)} runs", "cyan"),
                            (f"{clock(left)} left", "yellow"),
                        ]
                    )
        line.clear()
        _write_results(out, title, identity, runs)
