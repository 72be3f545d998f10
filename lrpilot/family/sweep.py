"""Sweeps a task over levels, and keeps what a controller would have observed in each run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.rules import LEVEL_FEATURES, START_LEVEL, Reading, default_range, make_rule
from lrpilot.envs import PILOT
from lrpilot.envs.options import EnvOptions
from lrpilot.trainees.base import Trainees
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from lrpilot.trainees.task import Task

DECISIONS = EnvOptions.max_steps
REACH = math.log(default_range(PILOT))  # of one action, in the log of the level
SPACING = 0.9
_MOST_RUNS = 10
_CLEARLY_WORSE = 1.08


@dataclass
class Sweep:
    """Runs of one task and seed, from the lowest target up. Levels are natural logs."""

    targets: np.ndarray  # [runs]
    losses: np.ndarray  # [runs]: on validation data at the end; infinite for a diverged run
    levels: np.ndarray  # [runs, decisions]: before each decision; NaN once a run has diverged
    observations: np.ndarray  # [runs, decisions, features]


class _Course:
    """Climbs to a target and wanders about it, as a controller does. A task's runs share one."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.gain, self.speed = rng.uniform(0.3, 0.8), rng.uniform(0.7, REACH)
        wander = np.convolve(rng.standard_normal(DECISIONS + 3), np.full(4, 0.5), "valid")
        share = (np.arange(DECISIONS) + 0.5) / DECISIONS
        moved = share * np.minimum(10 * share**2, 1 - share**2)  # a window's steps times its shape
        self.wander = rng.uniform(0.1, 0.5) * (wander - np.average(wander, weights=moved))

    def action(self, decision: int, gap: float) -> float:
        change = self.gain * (gap + self.wander[decision])
        return min(max(change, -self.speed), self.speed) / REACH


def _run(trainees: Trainees, course: _Course, targets: Sequence[float]) -> list[tuple]:
    task, start = trainees.task, trainees.task.start_level or START_LEVEL
    shape = (PILOT, task.steps, DECISIONS, None, start, task.optimizer.adaptive)
    rules = [make_rule(*shape) for _ in targets]
    levels = np.full((len(rules), DECISIONS), np.nan, np.float32)
    observations = np.zeros((len(rules), DECISIONS, len(LEVEL_FEATURES)), np.float32)
    readings = {row: Reading() for row in range(len(rules))}
    for decision in range(DECISIONS):
        for row, reading in readings.items():
            observations[row, decision] = rules[row].observe(reading)
            levels[row, decision] = math.log(rules[row].level)
        for rule, target in zip(rules, targets, strict=True):
            rule.act(course.action(decision, target - math.log(rule.level)))
        window = trainees.train([rule.window_rates() for rule in rules])
        losses, samples = window.losses.tolist(), window.sample.cpu().numpy()
        readings = {
            row: Reading(losses[row], samples[row], trainees.stands_for, network=trainees.network)
            for row in readings
            if math.isfinite(sum(losses[row]))
        }
        if not readings or rules[0].finished:
            break
    final = trainees.evaluate(task.data.val).loss.nan_to_num(math.inf, math.inf).tolist()
    return list(zip(targets, final, levels, observations, strict=True))


def _first_guess(task: Task, seed: int) -> float:
    if not task.optimizer.adaptive:
        return math.log(0.05)
    matrices = [p.detach() for p in task.new_model(seed).parameters() if p.dim() > 1]
    return math.log(0.07 * float(np.median([float(matrix.std()) for matrix in matrices])))


def _missing(targets: Sequence[float], losses: np.ndarray) -> list[float]:
    """Two runs must lie on each side of the best. One will do above, if it is clearly worse."""
    best = int(losses.argmin())
    below = [targets[0] - SPACING * (i + 1) for i in range(2 - best)]
    enough = best < len(targets) - 2 or losses[-1] > _CLEARLY_WORSE * losses[best]
    return below if enough else [*below, targets[-1] + SPACING]


def sweep(task: Task, seed: int) -> Sweep:
    rng = np.random.default_rng([seed, 1])
    course, centre = _Course(rng), _first_guess(task, seed) + rng.uniform(-0.5, 0.5) * SPACING
    wanted = [centre + SPACING * i for i in range(-1 - task.stacks_well, 2 + task.stacks_well)]
    runs: list[tuple] = []
    while wanted and len(runs) < _MOST_RUNS:
        if task.stacks_well and len(wanted) > 1:
            runs += _run(Stack(task, [seed] * len(wanted)), course, wanted)
        else:
            for target in wanted:
                runs += _run(Trainee(task, seed, precision="fp32"), course, [target])
        runs.sort(key=lambda run: run[0])
        wanted = _missing([run[0] for run in runs], np.array([run[1] for run in runs]))
    return Sweep(*(np.array(column) for column in zip(*runs, strict=True)))
