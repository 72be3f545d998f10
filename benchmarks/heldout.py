"""PilotLR against a sweep on every held-out task: runs `lrpilot compare` and joins the tables.

It resumes. With a new controller only that controller's runs are repeated.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT

PAIR = "--methods pilot linear"
HEADLINE = {
    "resnet18": "--built-with 1e-5 1e-3 1e-1",
    "resnet18_long": f"{PAIR} --rates 1e-3 3e-3 1e-2",
}
OTHERS = {
    "resnet18_sgd": f"{PAIR} --rates 3e-4 1e-3 3e-3 1e-2 3e-2 1e-1 3e-1",
    "lenet5_sgd": PAIR,
    "fine_tuning": PAIR,
    "transformer_lm": f"{PAIR} --rates 1e-4 3e-4 1e-3 3e-3 1e-2 3e-2 1e-1",
    "lstm_lm": f"{PAIR} --rates 3e-4 1e-3 3e-3 1e-2 3e-2 1e-1 3e-1",
    "colourising": PAIR,
    "friedman": f"{PAIR} --rates 1e-4 3e-4 1e-3 3e-3 1e-2 3e-2 1e-1",
}


def compare(name, out, extra):
    flags = ["--task", f"benchmarks.heldout_tasks:{name}", "--out", str(out / name)]
    flags += (HEADLINE | OTHERS)[name].split() + extra
    subprocess.run([sys.executable, "-m", "lrpilot", "compare", *flags], cwd=ROOT, check=True)


def print_table(out):
    print("| Task | Best of sweep (rate) | PilotLR | Ratio (95% interval) |\n" + "| --- " * 4 + "|")
    others = []
    for name in HEADLINE | OTHERS:
        if not (path := out / name / "results.json").exists():
            continue
        results = json.loads(path.read_text())
        rows = {row["method"]: row for row in results["rows"]}
        if not {"pilot", "linear"} <= set(rows):
            continue
        pilot, sweep = rows["pilot"], rows["linear"]
        outcome = f"diverged in {pilot['diverged']} | "
        if not pilot["diverged"]:
            interval = " ({:.3f} to {:.3f})".format(*pilot["ratio_interval"] or (math.nan,) * 2)
            outcome = f"{pilot['test_loss']:.4g} | {pilot['ratio']:.3f}{interval}"
        rate = f"{sweep['rate']:g}" + ", edge" * sweep["at_edge"]
        print(f"| {results['task']} | {sweep['test_loss']:.4g} ({rate}) | {outcome} |")
        others += [pilot["ratio"] or math.inf] if name in OTHERS else []
    if others:
        mean = statistics.geometric_mean(others)
        print(f"\n{len(others)} other tasks: geometric mean {mean:.3f}, worst {max(others):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to compare.")
    parser.add_argument("--only", nargs="*", choices=HEADLINE | OTHERS, default=HEADLINE | OTHERS)
    parser.add_argument("--results", default="runs/heldout")
    parser.add_argument("--at-once", type=int, default=1, help="tasks to run side by side")
    args, extra = parser.parse_known_args()
    out = Path(args.results).resolve()
    with ThreadPoolExecutor(args.at_once) as pool:
        list(pool.map(lambda name: compare(name, out, extra), args.only))
    print_table(out)


if __name__ == "__main__":
    main()
