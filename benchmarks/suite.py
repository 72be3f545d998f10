"""A controller against a sweep, and against other untuned methods, on a fixed suite of recipes.

Runs are kept in --results, which holds the sweeps already: a new controller costs one run a seed
for each of its columns. A changed recipe is run again. A change to the scheduler's code is not
noticed: delete the lines of the columns that it affects.
"""

import argparse
import ast
import functools
import hashlib
import inspect
import itertools
import math
import os
import statistics
from pathlib import Path

from common import ROOT, hardware

from benchmarks.recipes import full_size, language, numbers, parts, selection, vision
from lrpilot import checkpoint
from lrpilot.commands.compare.runner import train
from lrpilot.commands.compare.settings import Job
from lrpilot.intervals import paired_ratio
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.making import find_device, make_task
from lrpilot.tasks.options import TaskOptions

# Each recipe with the rate at which its sweep starts.
SUITES = {
    "reported": {
        vision.resnet18: 1e-3,
        vision.lenet5_sgd: 3e-2,
        vision.pretrained_resnet18: 3e-3,
        vision.little_data: 1e-3,
        vision.vit: 3e-3,
        vision.contrastive: 1e-2,
        vision.diffusion: 1e-2,
        vision.vae: 3e-3,
        language.transformer: 1e-2,
        language.muon: 1e-2,
        language.lstm: 3e-2,
        language.minilm: 3e-4,
        language.minilm_lora: 3e-3,
        numbers.recommender: 1e-2,
        numbers.clicks: 3e-2,
        numbers.graph: 1e-2,
        numbers.forecasting: 1e-2,
        numbers.long_run: 1e-2,
    },
    "selection": {
        selection.resnet10: 1e-3,
        selection.resnet10_sgd: 1e-2,
        selection.convnet: 1e-1,
        selection.repeated: 1e-3,
        selection.pretrained_resnet50: 1e-3,
        selection.pretrained_t5: 3e-3,
        selection.pretrained_bert: 3e-4,
    },
    "full-size": {
        full_size.resnet18_20_epochs: 3e-3,
        full_size.vit_20_epochs: 1e-3,
        full_size.language_model_10m: 1e-3,
        full_size.language_model_100m: 3e-4,
    },
}
COLUMNS = {
    "roles": "With roles",
    "plain": "Plain",
    "validated": "Validated",
    "default": "Default",
    "prodigy": "Prodigy",
    "schedule-free": "Schedule-Free",
    "replay": "Replay",
}
CONTROLLED = {"roles": "pilot", "plain": "pilot", "validated": "pilot", "replay": "replay"}
VALIDATIONS = 8  # in a run of the column "validated", which also has roles
RATES = [float(f"{digit}e{power}") for power in range(-7, 2) for digit in (1, 3)]


@functools.cache
def built(recipe, device="cpu"):
    return make_task(TaskOptions(task=recipe), find_device(device), 1, 1)


def run(recipe, column, rate, seed, job):
    task = built(recipe, job.device)
    untuned = {"prodigy": 1.0, "schedule-free": 2.5e-3 if task.traits.adaptive else 1.0}
    rate = rate or untuned.get(column, task.traits.rate)
    task = parts.without_roles(task) if column == "plain" else task
    validations = VALIDATIONS * (column == "validated")
    model, _, _, rates = train(job, task, CONTROLLED.get(column, column), rate, seed, validations)
    test, val = task.score(model, "test"), task.score(model, "val") if column == "linear" else None
    scores = {"test": test.loss, "accuracy": test.accuracy, "val": val and val.loss}
    scores |= {"peak": max(rates), "steps": task.steps}
    kept = {k: float(f"{v:.6g}") for k, v in scores.items() if v is not None and math.isfinite(v)}
    return {"recipe": task.name, "column": column, "seed": seed, **kept}


@functools.cache
def code(recipe):
    sources = (inspect.getsource(module) for module in (parts, inspect.getmodule(recipe)))
    return [recipe.__name__, *(ast.unparse(ast.parse(source)) for source in sources)]


class Runs:
    """Keys are made of code and not of data, whose last bits differ between processors."""

    def __init__(self, args):
        self.store, self.seeds = Store(args.results), range(args.seeds)
        self.job = Job(checkpoint=args.checkpoint, device=args.device)
        self.workers = args.workers or (cores() if args.device == "cpu" else 1)
        self.controller = Path(args.checkpoint or checkpoint.SHIPPED).read_bytes()

    def key(self, recipe, column, rate, seed):
        content = repr([code(recipe), column, rate, seed, self.job.device]).encode()
        return hashlib.sha256(content + self.controller * (column in CONTROLLED)).hexdigest()[:16]

    def of(self, cells):
        """For each (recipe, column, rate), its runs in the order of the seeds."""
        wanted = [(*cell, seed) for cell in cells for seed in self.seeds]
        jobs = {self.key(*one): functools.partial(run, *one, self.job) for one in wanted}
        runs = iter(self.store.fill(jobs, self.workers, "runs"))
        return {cell: list(itertools.islice(runs, len(self.seeds))) for cell in cells}

    def swept(self, guesses):
        """Each recipe's best rate on validation data, between two worse ones, and its runs."""
        best, moved = {recipe: RATES.index(rate) for recipe, rate in guesses.items()}, True
        while moved:
            near = {
                r: [(r, "linear", rate) for rate in RATES[i - 1 : i + 2]] for r, i in best.items()
            }
            runs, moved = self.of([cell for cells in near.values() for cell in cells]), False
            for recipe, cells in near.items():
                losses = [sum(run.get("val", math.inf) for run in runs[cell]) for cell in cells]
                if min(losses) < losses[1] or math.isinf(losses[1]):
                    best[recipe], moved = best[recipe] + (1 if losses[2] < losses[0] else -1), True
        return {r: (RATES[i], runs[r, "linear", RATES[i]]) for r, i in best.items()}


def ratio(runs, others):
    value, interval = paired_ratio(*([run.get("test") for run in some] for some in (runs, others)))
    return value or math.inf, interval


def cell(runs, others, column):
    value, interval = ratio(runs, others)
    if math.isinf(value):
        return "diverged"
    shown = interval and column in ("roles", "plain")
    return f"{value:.3f}" + (" ({:.2f} to {:.2f})".format(*interval) if shown else "")


def accuracy(*columns):
    known = [runs for runs in columns if all("accuracy" in run for run in runs)]
    return " / ".join(
        f"{100 * statistics.fmean(r['accuracy'] for r in runs):.1f}" for runs in known
    )


def show(best, runs, columns):
    rows = [["Recipe", "Steps", "Best rate", *map(COLUMNS.get, columns), "Accuracy, %"]]
    rows.append(["---"] * len(rows[0]))
    for recipe, (rate, swept) in best.items():
        own = [runs[recipe, column, None] for column in columns]
        cells = [cell(some, swept, column) for some, column in zip(own, columns, strict=True)]
        start = [swept[0]["recipe"], f"{swept[0]['steps']:,.0f}", f"{rate:g}"]
        rows.append([*start, *cells, accuracy(swept, *own[:2])])
    ratios = {c: [ratio(runs[r, c, None], best[r][1])[0] for r in best] for c in columns}
    ends = {
        "Geometric mean": lambda values: math.exp(statistics.fmean(map(math.log, values))),
        "Median": statistics.median,
        "Worst": max,
    }
    rows += [
        [name, "", "", *(f"{end(v):.3f}" for v in ratios.values()), ""]
        for name, end in ends.items()
    ]
    print(*("| " + " | ".join(row) + " |" for row in rows), sep="\n")
    for column in (column for column in columns if column in ("roles", "plain")):
        pairs = [ratio(runs[r, column, None], best[r][1])[1] or (0, math.inf) for r in best]
        wins, losses = sum(high < 1 for _, high in pairs), sum(low > 1 for low, _ in pairs)
        _, interval = paired_ratio(ratios[column], [1] * len(best))
        print(f"{COLUMNS[column]}: {wins} wins and {losses} losses by the intervals.", end=" ")
        print("Over recipes, {:.3f} to {:.3f}.".format(*interval) if interval else "")
        if "default" in columns:
            over = zip(best, ratios[column], ratios["default"], strict=True)
            worse = {r.__name__: round(a / b, 3) for r, a, b in over if a > 1.03 * b}
            print(f"  More than 3% worse than the default: {worse or 'none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="reported")
    parser.add_argument("--checkpoint", help="default: the shipped one")
    parser.add_argument("--columns", nargs="*", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--only", nargs="+", metavar="RECIPE", help="names of functions")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/recipes/runs.jsonl")
    args = parser.parse_args()
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    guesses = {
        r: g for r, g in SUITES[args.suite].items() if r.__name__ in (args.only or [r.__name__])
    }
    runs = Runs(args)
    best = runs.swept(guesses)
    print(f"{hardware(args.device)}; {args.seeds} paired seeds")
    show(best, runs.of([(r, c, None) for r in guesses for c in args.columns]), args.columns)


if __name__ == "__main__":
    main()
