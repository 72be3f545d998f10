"""Sweeps a task over levels, and keeps what a controller would have observed in each run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.all_controls import ACTIONS
from lrpilot.control.formulations import PILOT, default_range
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.options import EnvOptions
from lrpilot.tasks.tensors import TensorTask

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


class _ClimbAndWander:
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


def _run(
    task: TensorTask, seed: int, path: _ClimbAndWander, targets: Sequence[float], controls: str
) -> list[tuple]:
    options = {"task": task, "val_freq": DECISIONS, "precision": "fp32", "controls": controls}
    batch, slots = EpisodeBatch(PILOT, len(targets), task.device, options), range(len(targets))
    batch.reset(dict.fromkeys(slots, np.random.default_rng(seed)), dict.fromkeys(slots, seed))
    levels = np.full((len(targets), DECISIONS), np.nan, np.float32)
    observations = np.zeros((len(targets), DECISIONS, *batch.spaces[0].shape), np.float32)
    offsets = [0.0] * (len(ACTIONS) - 1 if controls == "all" else 0)
    for decision in range(DECISIONS):
        actions = {}
        for i, episode in batch.episodes.items():
            if not episode.done:
                level = levels[i, decision] = math.log(episode.rule.level)
                observations[i, decision] = episode.observation
                actions[i] = [path.action(decision, targets[i] - level), *offsets]
        batch.step(actions)
    final = [math.inf if e.diverged else e.val_loss for e in batch.episodes.values()]
    return list(zip(targets, final, levels, observations, strict=True))


def _first_guess(task: TensorTask, seed: int) -> float:
    if task.usual_level or not task.optimizer.adaptive:
        return math.log(task.usual_level or 0.05)
    matrices = [p.detach() for p in task.new_model(seed).parameters() if p.dim() > 1]
    return math.log(0.07 * float(np.median([float(matrix.std()) for matrix in matrices])))


def _missing(targets: Sequence[float], losses: np.ndarray) -> list[float]:
    """Two runs must lie on each side of the best. One will do above, if it is clearly worse."""
    best = int(losses.argmin())
    below = [targets[0] - SPACING * (i + 1) for i in range(2 - best)]
    enough = best < len(targets) - 2 or losses[-1] > _CLEARLY_WORSE * losses[best]
    return below if enough else [*below, targets[-1] + SPACING]


def sweep(task: TensorTask, seed: int, controls: str = "level") -> Sweep:
    """Only the level is swept: `controls` chooses the features and the guards."""
    rng = np.random.default_rng([seed, 1])
    path, centre = _ClimbAndWander(rng), _first_guess(task, seed) + rng.uniform(-0.5, 0.5) * SPACING
    wanted = [centre + SPACING * i for i in range(-1 - task.stacks_well, 2 + task.stacks_well)]
    runs: list[tuple] = []
    while wanted and len(runs) < _MOST_RUNS:
        runs += _run(task, seed, path, wanted, controls)
        runs.sort(key=lambda run: run[0])
        wanted = _missing([run[0] for run in runs], np.array([run[1] for run in runs]))
    return Sweep(*(np.array(column) for column in zip(*runs, strict=True)))
