"""How widely the family's best rate varies, and how PilotLR does on tasks that it has not met."""

import argparse
import functools
from pathlib import Path

import numpy as np
import torch
from common import hardware

from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.methods import pilot_lr
from lrpilot.tasks.family.draw import draw_task
from scripts.supervised.imitate import informative
from scripts.supervised.library import REPORTED_SEEDS, Family


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=len(REPORTED_SEEDS))
    parser.add_argument("--checkpoint", help="default: the shipped one")
    parser.add_argument("--sweeps", type=Path, default="runs/sweeps")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    seeds, best_rates, ratios = REPORTED_SEEDS[: args.tasks], [], []
    for seed, sweep in zip(seeds, Family(args.sweeps).sweeps(seeds), strict=True):
        if informative(sweep):
            task = draw_task(seed)
            method = functools.partial(pilot_lr, task, checkpoint=args.checkpoint)
            model = train(task, seed, method, task.validations).model
            best_rates.append(np.exp(sweep.targets[sweep.losses.argmin()]))
            ratios.append(task.score(model, "val").loss / sweep.losses.min())
    ratios = np.array(ratios)
    finite = ratios[np.isfinite(ratios)]
    low, high = np.percentile(best_rates, (5, 95), method="nearest")
    print(
        f"{hardware()}; the rate mattered on {len(ratios)} of {len(seeds)} tasks\n"
        f"Best rate: {min(best_rates):.0e} to {max(best_rates):.0e}; "
        f"90% in {low:.0e} to {high:.0e}\n"
        f"Over the sweep's best: median {np.median(finite):.3f}, geometric mean "
        f"{np.exp(np.log(finite).mean()):.3f}, {(finite > 1.1).sum()} above 1.10, "
        f"worst {finite.max():.3f}, {len(ratios) - len(finite)} more diverged"
    )


if __name__ == "__main__":
    main()
