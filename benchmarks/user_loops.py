"""Counts the runs that Pilot harms, of 500 random loops of the kinds that users write.

    python -m benchmarks.user_loops [--first SEED] [--runs N] [--baselines FILE]

A run is *harmed* if its score ends a quarter above AdamW's best of three rates, beyond the noise
between seeds, and by more than 1% of its first score. The score is the held-out value of the
objective that holds at the end, on the weights that the loop ends with. AdamW has warm-up and
linear decay, and skips a step whose loss is not finite. The noise reaches two standard deviations
above the mean of its best rate over three orders of the batches, and is measured only where it
decides. `loop_baselines.json` keeps AdamW's results.
"""

import argparse
import json
import math
import statistics
import sys
import warnings
import zlib
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lrpilot
from benchmarks.loop_problems import Loop, Trial, draw
from lrpilot.control.schedule import warmup_and_decay

BASELINES = Path(__file__).with_name("loop_baselines.json")
REPORTED = range(1000, 1500)  # develop on other seeds
_ABOVE_BEST, _OF_FIRST, _DEVIATIONS, _OTHER_ORDERS = 0.25, 0.01, 2, (1, 2)


def run_pilot(loop: Loop, **options: Any) -> tuple[float, lrpilot.Pilot]:
    """The score, and the optimizer at its end. The options are Pilot's."""
    trial, steps_per_epoch = Trial(loop), loop.steps_a_pass if loop.tells_passes else None
    optimizer = lrpilot.Pilot(trial.model, loop.steps, steps_per_epoch, **options)

    def update(step: int, losses: list[Tensor]) -> None:
        if len(losses) == 1:
            optimizer.step(loss=losses[0])
            return
        for loss in losses:
            optimizer.observe(loss)
        optimizer.step()

    return trial.train(update, optimizer.observe_validation), optimizer


def rates(loop: Loop) -> tuple[float, float, float]:
    """AdamW's. Networks this small take high rates, and lower ones where a trained body moves."""
    return (1e-2, 3e-2, 1e-1) if loop.start in ("scratch", "frozen body") else (3e-3, 1e-2, 3e-2)


def run_adamw(loop: Loop, rate: float, order: int = 0) -> float:
    trial = Trial(loop, order)
    optimizer = torch.optim.AdamW(trial.model.parameters(), fused=True)

    def update(step: int, losses: list[Tensor]) -> None:
        if all(map(math.isfinite, losses)):
            optimizer.param_groups[0]["lr"] = rate * warmup_and_decay(step, loop.steps)
            optimizer.step()

    return trial.train(update)


class Baselines:
    """AdamW's results. They are used while a loop's settings and first score are unchanged."""

    def __init__(self, path: Path = BASELINES) -> None:
        self.path = path
        # The first score, the best rate, and its score for each order of the batches so far.
        self.known: dict[str, list[float]] = json.loads(path.read_text()) if path.exists() else {}

    def best(self, loop: Loop) -> tuple[float, float, float]:
        """The first score, AdamW's best rate, and the score of that rate."""
        key, first = self._key(loop), Trial(loop).score()
        if key not in self.known or not math.isclose(self.known[key][0], first, rel_tol=1e-3):
            score, rate = min((run_adamw(loop, rate), rate) for rate in rates(loop))
            self._keep(key, [first, rate, score])
        first, rate, score = self.known[key][:3]
        return first, rate, score

    def noise_limit(self, loop: Loop) -> float:
        """The highest score that the noise between seeds explains."""
        key, (first, rate, best) = self._key(loop), self.best(loop)
        if len(self.known[key]) == 3:
            others = [run_adamw(loop, rate, order) for order in _OTHER_ORDERS]
            self._keep(key, [first, rate, best, *others])
        scores = self.known[key][2:]
        if math.inf in scores:
            return sys.float_info.max
        return statistics.mean(scores) + _DEVIATIONS * statistics.stdev(scores)

    @staticmethod
    def _key(loop: Loop) -> str:
        return f"{loop.seed}-{zlib.crc32(repr((astuple(loop), rates(loop))).encode()):x}"

    def _keep(self, key: str, values: list[float]) -> None:
        self.known[key] = [float(f"{value:.5g}") for value in values]
        self.path.write_text(json.dumps(self.known, separators=(",", ":")) + "\n")


@dataclass(frozen=True)
class Outcome:
    harmed: bool
    score: float
    best: float  # AdamW's
    rate: float  # at which AdamW was best
    first: float

    def __str__(self) -> str:
        return f"{self.score:.3g}, AdamW {self.best:.3g} at {self.rate:g}, first {self.first:.3g}"


def judge(loop: Loop, score: float, baselines: Baselines) -> Outcome:
    """The outcome of any run of the loop that ended at this score."""
    first, rate, best = baselines.best(loop)
    behind = score - best > max(_ABOVE_BEST * best, _OF_FIRST * first)
    return Outcome(behind and score > baselines.noise_limit(loop), score, best, rate, first)


def outcome(loop: Loop, baselines: Baselines) -> Outcome:
    return judge(loop, run_pilot(loop)[0], baselines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=REPORTED.start, help="the first seed")
    parser.add_argument("--runs", type=int, default=len(REPORTED))
    parser.add_argument("--baselines", type=Path, default=BASELINES, help="where AdamW's are kept")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error(f"--runs must be 1 or more, not {args.runs}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*pilot")
    baselines, harmed, ratios = Baselines(args.baselines), 0, []
    for loop in map(draw, range(args.first, args.first + args.runs)):
        result = outcome(loop, baselines)
        ratios.append(result.score / result.best)
        if result.harmed:
            harmed += 1
            print(f"harmed: {result}. {loop}", flush=True)
    print(f"Pilot harmed {harmed} of {args.runs} runs")
    print(f"Pilot over AdamW's best, geometric mean: {statistics.geometric_mean(ratios):.3f}")
    return int(harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
