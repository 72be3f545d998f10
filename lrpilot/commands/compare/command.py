"""Reads the flags, runs the comparison, and writes its results."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from lrpilot import __version__, checkpoint
from lrpilot.commands.compare import words
from lrpilot.commands.compare.entrants import (
    OPTIMIZER,
    SHIPPED,
    Entrant,
    choose_entrants,
    controller_record,
    read_controllers,
)
from lrpilot.commands.compare.folder import RESULTS, Folder
from lrpilot.commands.compare.plots import curves_figure, sweep_figure
from lrpilot.commands.compare.runner import Race
from lrpilot.commands.compare.settings import Comparison, Job
from lrpilot.commands.compare.summary import Row, summarise
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError, refuse
from lrpilot.fields import bad_values, take
from lrpilot.files import claim_folder
from lrpilot.flags import FlagParser
from lrpilot.pilot import unsteered
from lrpilot.plotting import render
from lrpilot.run.machine import default_workers
from lrpilot.run.processes import forking_context
from lrpilot.run.records import scrubbed, shareable
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.making import with_adamw_for_pilot
from lrpilot.tasks.options import TaskOptions, overruled

_SPLIT = "The task has no test data, so half of its val chose the rates and the other half scores."
_REWARDED = "Training on this task sees both halves, which flatters a controller. Give Task a test."
_ON_ADAMW = "The task's optimizer is Pilot, so the sweep, the default and PilotLR use AdamW."


def _results(title: str, task: BaseTask, flags: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    controllers: dict[str, Any] = {}
    for entrant in (row.entrant for row in rows):
        if (one := entrant.controller) and (entrant.method, one.name) == (OPTIMIZER, SHIPPED):
            controllers["shipped for Pilot"] = checkpoint.SHIPPED_PILOT
        elif one:
            controllers[one.name] = one.path
    in_use = shareable(flags | {"env": ENV_IDS[0]})
    return {
        "task": title,
        "versions": {"lrpilot": __version__, "torch": torch.__version__},
        "settings": {name: in_use[name] for name in flags if name in in_use},
        "optimizer": type(task.optimizer_for(task.new_model(0))).__name__,
        "objective": task.objective_name,
        "maximize": task.maximize,
        "controllers": {name: controller_record(path) for name, path in controllers.items()},
        "conclusion": words.closing(rows),
        "rows": [row.as_record() for row in rows],
        "runs": [
            {"label": row.entrant.label} | run
            for row in rows
            for runs in row.sweep.values()
            for run in runs
        ],
    }


def _that_can_run(entrants: list[Entrant], task: BaseTask) -> list[Entrant]:
    try:
        unsteered(task.new_model(0), **task.role_hints)
    except UserError as error:
        print(f"Leaving out Pilot: {error}")
        return [entrant for entrant in entrants if entrant.method != OPTIMIZER]
    return entrants


def _compare(job: Job, comparison: Comparison, entrants: list[Entrant]) -> None:
    given, out = job.build(), Path(comparison.out)
    whole = with_adamw_for_pilot(given)
    task, notes = whole.with_test(), []
    if task is not whole:
        notes = [_SPLIT, _REWARDED] if comparison.checkpoint else [_SPLIT]
    notes += [_ON_ADAMW] * (whole is not given)
    entrants = entrants if comparison.methods else _that_can_run(entrants, task)
    flags = {k: v for k, v in vars(job).items() if k != "download"} | {"steps": task.steps}
    title, first = words.printable(scrubbed(task.title)), comparison.first_seed
    with claim_folder(out / ".lrpilot.lock", "--out"):
        folder = Folder(out, flags, comparison.overwrite)
        print(*task.notes, f"{title}: running it once, to recognise it.", sep="\n", flush=True)
        seeds = range(first, first + comparison.seeds)
        race = Race(
            dataclasses.replace(job, download=False), task, entrants, seeds, comparison.rates
        )
        plan = race.plan(folder.store)
        done = len(plan.keys() & folder.store.results.keys())
        print(f"{len(plan)} runs, {done} of them done before.", flush=True)
        workers = comparison.workers or default_workers([0 if task.device.type == "cuda" else -1])
        rows = summarise(race.run(folder.store, workers), task.maximize)
        results = _results(title, task, flags, rows)
        results["tested_on"] = "test" if task is whole else "half of val"
        folder.write(
            [
                words.page(title, task, rows, notes, words.as_markdown).encode(),
                json.dumps(results, indent=1).encode(),
                render(sweep_figure(title, task, rows), "png"),
                render(curves_figure(title, rows), "png"),
            ]
        )
    print(f"Wrote {', '.join(RESULTS)} in {out}\n")
    print(words.page(title, task, rows, notes, words.printable), end="")


def main() -> None:
    description = "Set controllers beside the shipped one and a sweep of rates, on the same seeds."
    given, problems = FlagParser(description, Comparison, TaskOptions, Job).read()
    job, comparison = take(Job, given), take(Comparison, given)
    refuse(problems + bad_values(job) + bad_values(comparison))
    forking_context()
    for note in overruled(given):
        print(note)
    with tempfile.TemporaryDirectory() as copies:
        controllers = read_controllers(comparison.checkpoint or (), Path(copies))
        _compare(job, comparison, choose_entrants(comparison.methods, controllers))
