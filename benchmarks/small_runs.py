"""Counts the runs that a contender ruins, of 1,000 small random ones.

    python -m benchmarks.small_runs [--contender NAME] [--first SEED] [--runs N]

A run *blows up* if its held-out loss ends over 1.1 times the untrained network's, or not finite.
It *stays untrained* if it makes less than a quarter of a sweep's gain, where that sweep *learns*:
takes a quarter or more off the loss. Gains are counted from the untrained network, and again from
the best constant guess. The sweep is of warm-up and linear decay, or for a run that is stopped
early, of constant rates. A run that itself takes off a quarter cannot be ruined, so only the
others are swept, once: `small_sweeps.json` keeps the results.
"""

import argparse
import collections
import json
import math
import sys
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import lrpilot
from benchmarks.small_problems import OPTIMIZERS, Problem, Trial, draw
from lrpilot.control import guards
from lrpilot.control.schedule import warmup_and_decay

SWEEPS = Path(__file__).with_name("small_sweeps.json")
REPORTED = range(1000, 2000)  # develop on other seeds
_SHARE, _BLOWN_UP, _SPACING = 0.25, 1.1, 3.0


def train(trial: Trial, step: Callable[[Tensor], object]) -> float:
    for index in range(trial.problem.steps):
        trial.model.zero_grad()
        loss = trial.loss(index)
        loss.backward()
        step(loss.detach())
        if not math.isfinite(loss.item()):
            break
    return trial.score()


def pilot_lr(trial: Trial) -> float:
    problem, model = trial.problem, trial.model
    weights = lrpilot.param_groups(model) if problem.roles else model.parameters()
    optimizer = OPTIMIZERS[problem.optimizer](weights)
    scheduler = lrpilot.PilotLR(optimizer, problem.planned, verbose=False)
    return train(trial, lambda loss: (optimizer.step(), scheduler.step(loss)))


def pilot(trial: Trial) -> float:
    """In place of the problem's optimizer, which the sweep still uses."""
    problem = trial.problem
    optimizer = lrpilot.Pilot(trial.model, problem.planned)
    train(trial, lambda loss: optimizer.step(loss=loss))
    if not optimizer.finished:
        optimizer.finish()
    return trial.score()


# From a fresh trial to its final score.
CONTENDERS: dict[str, Callable[[Trial], float]] = {"PilotLR": pilot_lr, "Pilot": pilot}


def at_rate(problem: Problem, rate: float) -> float:
    trial, stopped = Trial(problem), problem.planned > problem.steps
    optimizer = OPTIMIZERS[problem.optimizer](trial.model.parameters())
    shapes = (1.0 if stopped else warmup_and_decay(i, problem.steps) for i in range(problem.steps))

    def step(loss: Tensor) -> None:
        optimizer.param_groups[0]["lr"] = rate * next(shapes)
        optimizer.step()

    return train(trial, step)


def sweep(problem: Problem) -> float:
    """The best score. Rates rise from steps of 0.001 until two in a row are clearly past it."""
    trial = Trial(problem)
    untrained, optimizer = trial.score(), OPTIMIZERS[problem.optimizer](trial.model.parameters())
    trial.loss(0).backward()
    for weight in trial.model.parameters():
        weight.data.zero_()  # so that the smallest step can be measured
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    longest = max(weight.abs().max().item() for weight in trial.model.parameters())
    scores, rate = [untrained], 1e-3 / (longest or 1.0)
    while len(scores) < 24 and (len(scores) < 5 or min(scores[-2:]) < 1.2 * min(scores)):
        scores.append(at_rate(problem, rate))
        rate *= _SPACING
    return min(scores)


class Sweeps:
    """A stored sweep is used while its problem's settings and untrained score are unchanged."""

    def __init__(self, path: Path = SWEEPS) -> None:
        self.path, self.known = path, json.loads(path.read_text()) if path.exists() else {}

    def best(self, problem: Problem, untrained: float) -> float:
        key = f"{problem.seed}-{zlib.crc32(repr(problem).encode()):x}"
        if key not in self.known or not math.isclose(self.known[key][0], untrained, rel_tol=1e-3):
            self.known[key] = [float(f"{value:.5g}") for value in (untrained, sweep(problem))]
            self.path.write_text(json.dumps(self.known, separators=(",", ":")) + "\n")
        return self.known[key][1]


def outcome(problem: Problem, contender: str, sweeps: Sweeps) -> tuple[str, str]:
    """A verdict, of which "blew up" and "untrained" are ruin, and the scores behind it."""
    trial = Trial(problem)
    untrained, constant = trial.score(), trial.constant_score()
    score = CONTENDERS[contender](trial)
    scores = f"{score:.3g}, untrained {untrained:.3g}, constant {constant:.3g}"
    starts = (untrained, min(untrained, constant))
    if score <= (1 - _SHARE) * min(starts):
        return "learned", scores
    best = sweeps.best(problem, untrained)
    learnable = [start for start in starts if best <= (1 - _SHARE) * start]
    missed = any(start - score < _SHARE * (start - best) for start in learnable)
    if score > _BLOWN_UP * untrained:
        verdict = "blew up" if learnable else "blew up, with nothing to learn"
    else:
        verdict = "untrained" if missed else "learned" if learnable else "nothing to learn"
    return verdict, f"{scores}, sweep {best:.3g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contender", choices=CONTENDERS, default="PilotLR")
    parser.add_argument("--first", type=int, default=REPORTED.start, help="the first seed")
    parser.add_argument("--runs", type=int, default=len(REPORTED))
    parser.add_argument("--sweeps", type=Path, default=SWEEPS, help="where sweeps are kept")
    parser.add_argument(
        "--no-step-bound", action="store_true", help="take out that guard, to see what it gives"
    )
    args = parser.parse_args()
    if args.no_step_bound:
        guards._MOST_UPDATE_RATIO = 1e30
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*pilot")
    sweeps, counts = Sweeps(args.sweeps), collections.Counter[str]()
    for problem in map(draw, range(args.first, args.first + args.runs)):
        verdict, scores = outcome(problem, args.contender, sweeps)
        counts[verdict] += 1
        if verdict in ("blew up", "untrained"):
            print(f"{verdict}: {scores}. {problem}", flush=True)
    ruined = counts["blew up"] + counts["untrained"]
    print(f"{args.contender} ruined {ruined} of {args.runs} runs: {dict(counts)}")
    return int(ruined > 0)


if __name__ == "__main__":
    sys.exit(main())
