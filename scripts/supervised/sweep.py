"""Sweeps a task over levels, and keeps what a controller would have observed in each run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lrpilot.control.actor import Actor
from lrpilot.control.controls import ACTIONS
from lrpilot.control.formulations import PILOT, default_range
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.options import EnvOptions
from lrpilot.tasks.tensors import TensorTask

DECISIONS = EnvOptions.max_steps
LEVEL_SPAN = math.log(default_range(PILOT))  # of one action, in the log of the level
SPACING = 0.9
_USUAL_RUNS, _MOST_RUNS = 8, 12  # the second while the best is still at an edge
_CLEARLY_WORSE = 1.04

# From the decision, and every run's level and observation, to their steps of the level.
Steer = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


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
        self.gain, self.speed = rng.uniform(0.3, 0.8), rng.uniform(0.7, LEVEL_SPAN)
        wander = np.convolve(rng.standard_normal(DECISIONS + 3), np.full(4, 0.5), "valid")
        share = (np.arange(DECISIONS) + 0.5) / DECISIONS
        moved = share * np.minimum(10 * share**2, 1 - share**2)  # a window's steps times its shape
        self.wander = rng.uniform(0.1, 0.5) * (wander - np.average(wander, weights=moved))

    def towards(self, targets: Sequence[float]) -> Steer:
        def steer(decision: int, levels: np.ndarray, observations: np.ndarray) -> np.ndarray:
            change = self.gain * (np.array(targets) - levels + self.wander[decision])
            return change.clip(-self.speed, self.speed) / LEVEL_SPAN

        return steer


def _run(
    task: TensorTask, seed: int, steer: Steer, count: int, others: Actor | None
) -> tuple[list[float], np.ndarray, np.ndarray]:
    """The runs' losses, levels and observations, as in `Sweep`. `others` sets all but the level."""
    options = {"task": task, "val_freq": DECISIONS, "precision": "fp32", "controls": "all"}
    batch, slots = EpisodeBatch(PILOT, count, task.device, options), range(count)
    batch.reset(dict.fromkeys(slots, np.random.default_rng(seed)), dict.fromkeys(slots, seed))
    levels = np.full((count, DECISIONS), np.nan, np.float32)
    observations = np.zeros((count, DECISIONS, *batch.spaces[0].shape), np.float32)
    actions, memory = np.zeros((count, len(ACTIONS))), others and others.initial_state(count)
    for decision in range(DECISIONS):
        going = {i: episode for i, episode in batch.episodes.items() if not episode.done}
        for i, episode in going.items():
            levels[i, decision] = math.log(episode.schedule.level)
            observations[i, decision] = episode.observation
        steps = steer(decision, levels[:, decision], observations[:, decision])
        if others and memory:
            actions, memory = others.act(observations[:, decision], memory)
        batch.step({i: [steps[i], *actions[i, 1:]] for i in going})
    final = [math.inf if e.diverged else e.val_loss for e in batch.episodes.values()]
    return final, levels, observations


def practise(task: TensorTask, seed: int, actor: Actor) -> tuple[np.ndarray, np.ndarray]:
    """The levels and observations of runs that the actor steers, with a push now and then.

    A sweep's runs keep their level. Fitted to those alone, an actor has never seen a run that it
    has led astray, and takes the traces of an early overshoot as a reason to go ever lower.
    """
    count, rng = 1 + 2 * task.stacks_well, np.random.default_rng([seed, 3])
    pushes = rng.normal(0, 0.5, (DECISIONS, count)) * (rng.random((DECISIONS, count)) < 0.15)
    memory = actor.initial_state(count)

    def steer(decision: int, levels: np.ndarray, observations: np.ndarray) -> np.ndarray:
        nonlocal memory
        actions, memory = actor.act(observations, memory)
        return (actions[:, 0] + pushes[decision]).clip(-1, 1)

    return _run(task, int(rng.integers(2**31)), steer, count, actor)[1:]


def _first_guess(task: TensorTask, seed: int) -> float:
    if task.usual_level or not task.optimizer.adaptive:
        return math.log(task.usual_level or 0.05)
    matrices = [p.detach() for p in task.new_model(seed).parameters() if p.dim() > 1]
    share = (0.04 if task.trained else 0.16) if task.traits.is_pilot else 0.07
    size = float(np.median([float(m.std()) for m in matrices] or [0.3]))
    return math.log(share * max(size, 0.2 * task.name.startswith("table")))


def _missing(targets: Sequence[float], losses: np.ndarray) -> list[float]:
    """Two runs must lie on each side of the best. One will do, if it is clearly worse."""
    best = int(losses.argmin())
    low_enough = best > 1 or losses[0] > _CLEARLY_WORSE * losses[best]
    below = [] if low_enough else [targets[0] - SPACING]
    enough = best < len(targets) - 2 or losses[-1] > _CLEARLY_WORSE * losses[best]
    return below if enough else [*below, targets[-1] + SPACING]


def sweep(task: TensorTask, seed: int, others: Actor | None = None) -> Sweep:
    """Only the level is swept. The other controls are neutral, unless `others` sets them."""
    rng = np.random.default_rng([seed, 1])
    path, centre = _ClimbAndWander(rng), _first_guess(task, seed) + rng.uniform(-0.5, 0.5) * SPACING
    wanted = [centre + SPACING * i for i in range(-1 - task.stacks_well, 2 + task.stacks_well)]
    runs: list[tuple] = []
    while wanted and len(runs) < _MOST_RUNS:
        found = _run(task, seed, path.towards(wanted), len(wanted), others)
        runs += zip(wanted, *found, strict=True)
        runs.sort(key=lambda run: run[0])
        losses = np.array([run[1] for run in runs])
        bracketed = 0 < losses.argmin() < len(runs) - 1
        if len(runs) >= _USUAL_RUNS and (bracketed or np.isinf(losses).all()):
            break
        wanted = _missing([run[0] for run in runs], losses)
    return Sweep(*(np.array(column) for column in zip(*runs, strict=True)))
