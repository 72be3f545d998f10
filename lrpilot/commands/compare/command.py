"""Plans the runs, does those that are missing in parallel, and writes the results."""

import dataclasses
import functools
import importlib.util
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lrpilot import checkpoint
from lrpilot.commands.compare import settings
from lrpilot.commands.compare.plots import curves_figure, sweep_figure
from lrpilot.commands.compare.runner import run_once
from lrpilot.commands.compare.settings import CONTROLLERS, METHODS, PACKAGES, Comparison, Job
from lrpilot.commands.compare.summary import summarise, table
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError, refuse
from lrpilot.fields import bad_values, take
from lrpilot.files import claim_folder, read_records, write_atomically
from lrpilot.flags import FlagParser
from lrpilot.plotting import render
from lrpilot.run.jobs import Store
from lrpilot.run.machine import default_workers
from lrpilot.run.processes import forking_context
from lrpilot.tasks.fingerprint import digest, fingerprint
from lrpilot.tasks.options import TaskOptions, overruled

_INSTALL = 'Run `pip install ".[baselines]"` in the checkout.'
_MARKUP = re.compile(r"[\\`*\[\]<>&|!~$#]|(?<![^\W_])_|_(?![^\W_])")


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


def plan_runs(job: Job, comparison: Comparison) -> dict[str, Callable[[], dict[str, Any]]]:
    """Each run under a digest of its task's content, its method and its controller."""
    methods, task, controller = _methods(comparison), job.build(), b""
    if set(methods) & set(CONTROLLERS):
        path = Path(job.checkpoint or checkpoint.SHIPPED)
        if (env := checkpoint.load(path)["settings"]["env"]) not in ENV_IDS:
            raise UserError(f"{path} was trained on {env}; use one of {ENV_IDS}.")
        controller = path.read_bytes()
    swept = comparison.rates or (
        settings.ADAM_RATES if task.traits.adaptive else settings.SGD_RATES
    )
    first = comparison.built_with[:1]
    rates = {"pilot": comparison.built_with, "untrained": first, "replay": first}
    rates |= {"prodigy": (1.0,), "default": (task.traits.rate,)}
    seeds = range(comparison.first_seed, comparison.first_seed + comparison.seeds)
    contents, job = (
        {s: fingerprint(task, s) for s in seeds},
        dataclasses.replace(job, download=False),
    )
    return {
        digest([content, seed, method, rate, controller * (method in CONTROLLERS)]): (
            functools.partial(run_once, job, method, rate, seed)
        )
        for seed, content in contents.items()
        for method in methods
        for rate in rates.get(method, swept)
    }


def _claim_store(path: Path, identity: dict[str, Any], overwrite: bool) -> Store:
    """The first line says which flags the folder's results are of, so that none is lost."""
    records = read_records(path) if path.exists() and not overwrite else []
    if not records:
        write_atomically(path, (json.dumps(identity) + "\n").encode())
    elif changed := [key for key in identity if records[0].get(key) != identity[key]]:
        raise UserError(
            f"{path.parent} holds a comparison with another {', '.join(changed)}. Choose another "
            "--out, or add --overwrite."
        )
    return Store(path)


def _write_results(out: Path, title: str, identity: dict[str, Any], runs: list[dict]) -> None:
    rows, seeds = summarise(runs), len({run["seed"] for run in runs})
    text = (
        f", {seeds} paired seed{'s' * (seeds > 1)}\n\n{table(rows)}\n\n"
        "Rates are chosen on validation data. The ratio is to the swept warm-up and linear decay.\n"
        + "(edge): the best rate is the sweep's first or last; widen --rates.\n"
        * any(row["at_edge"] for row in rows)
    )
    results = {"task": title, "settings": identity, "rows": rows, "runs": runs}
    files = {
        "table.md": (_MARKUP.sub(r"\\\g<0>", title).replace("\\<", "&lt;") + text).encode(
            errors="replace"
        ),
        "results.json": json.dumps(results, indent=1).encode(),
        "sweep.png": render(sweep_figure(title, runs, rows), "png"),
        "curves.png": render(curves_figure(title, runs, rows), "png"),
    }
    for name, content in files.items():
        write_atomically(out / name, content)
    print(f"\n{title}{text}\nWrote {', '.join(files)} in {out}")


def main() -> None:
    description = "Run a controller once beside schedules that are each swept over rates."
    given, problems = FlagParser(description, TaskOptions, Job, Comparison).read()
    job, comparison = take(Job, given), take(Comparison, given)
    refuse(problems + bad_values(job) + bad_values(comparison))
    forking_context()
    settings.build_task.cache_clear()  # the files may have changed since an earlier call
    task, plan, out = job.build(), plan_runs(job, comparison), Path(comparison.out)
    identity = {k: v for k, v in vars(job).items() if k not in ("checkpoint", "download")}
    identity["steps"] = task.steps
    with claim_folder(out / ".lock", "--out"):
        store = _claim_store(out / "runs.jsonl", identity, comparison.overwrite)
        done = len(plan.keys() & store.results.keys())
        opening = f"{task.title}: {len(plan)} runs, {done} of them done before."
        print(*overruled(given), *task.notes, opening, sep="\n", flush=True)
        workers = comparison.workers or default_workers([0 if task.device.type == "cuda" else -1])
        _write_results(out, task.title, identity, store.fill(plan, workers, "runs"))
