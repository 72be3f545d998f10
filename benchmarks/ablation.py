"""What each part of Pilot gives: the loss without it over that with it, on the selection recipes.

With --checkpoint, other controllers are set against the shipped one instead.
"""

import argparse
import os
from pathlib import Path

from common import ROOT, hardware
from suite import paired, print_table, ratio, summary

from benchmarks.columns import PARTS
from benchmarks.recipes import selection
from benchmarks.recipes.suites import SUITES
from benchmarks.suite_runs import Runs
from lrpilot import checkpoint
from lrpilot.run.machine import cores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", nargs="+", default=[])
    parser.add_argument("--column", choices=("pilot", "roles"), default="pilot")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/recipes/runs.jsonl")
    args = parser.parse_args()
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    twin = selection.resnet10_sgd if args.column == "pilot" else None  # of resnet10, under Pilot
    recipes = [recipe for recipe in SUITES["selection"] if recipe is not twin]
    variants = {path: (("checkpoint", path),) for path in args.checkpoint} or {
        **{f"No {part}": (("without", part),) for part in PARTS},
        "`PilotLR`'s controller": (("checkpoint", str(checkpoint.SHIPPED)),),
    }
    cells = [(r, args.column, settings) for r in recipes for settings in [(), *variants.values()]]
    runs = Runs(args.results, args.seeds, "cpu", cores()).of(cells)
    results = [
        [paired(runs[r, args.column, settings], runs[r, args.column, ()]) for r in recipes]
        for settings in variants.values()
    ]
    print(f"{hardware('cpu')}; {args.seeds} paired seeds\n")
    rows = [["Recipe", *variants]]
    for recipe, *row in zip(recipes, *results, strict=True):
        name = runs[recipe, args.column, ()][0]["recipe"]
        rows.append([name, *(f"{ratio(result):.3f}" for result in row)])
    print_table([*rows, ["Geometric mean", *(summary(column)[0] for column in results)]])


if __name__ == "__main__":
    main()
