"""How long a run of a task takes, from a few of its steps."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.choosing import mean_steps, seeds_in_turn

_ENOUGH_SECONDS, _LARGEST_SHARE = 0.5, 0.1  # of timed steps; the second is of the run's
_FEWEST_STEPS = 7
_HARMLESS_RATE = 1e-6
_DECISION_SECONDS = 0.002  # for the features and the actor, which only a tiny trainee notices


class Seconds(NamedTuple):
    wall: float
    cpu: float


def _timed(work: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """[wall, cpu]. `work` must wait for the device."""
    before = np.array([time.perf_counter(), time.process_time()])
    work(*arguments)
    return np.array([time.perf_counter(), time.process_time()]) - before


def time_episode(batch: EpisodeBatch) -> Seconds:
    """The mean over the batch's tasks and lengths."""
    count = len(batch.tasks[batch.options[0]])
    try:
        each = [_time_task(batch, seed) for seed in seeds_in_turn(0, count, count)]
    finally:
        batch.close()
    return Seconds(*np.mean(each, axis=0).tolist())


def _time_task(batch: EpisodeBatch, seed: int) -> np.ndarray:
    batch.reset({0: np.random.default_rng(seed)})
    trainees, options = batch.trainee_rows[0][0], batch.options[0]
    task, steps = trainees.task, mean_steps(trainees.task, options)

    def train(count: int) -> None:
        trainees.train([[_HARMLESS_RATE] * count]).losses.cpu()

    # Rounds double. The first allocate, choose kernels and capture a graph, and any can be held
    # up by other work, so the faster of the last two counts.
    most, rounds = max(_LARGEST_SHARE * steps, min(_FEWEST_STEPS, steps / 2)), [_timed(train, 1)]
    while (count := 2 ** len(rounds)) * 2 - 1 <= most:
        rounds.append(_timed(train, count) / count)
        if count * 2 > _FEWEST_STEPS and rounds[-1][0] * count >= _ENOUGH_SECONDS:
            break
    validation = _timed(lambda: trainees.score("val").loss.cpu())
    validations = 1 + max(task.validations, 1) + (options.max_steps - 1) // (options.val_freq or 1)
    validations += options.stretches - 1
    overhead = _timed(task.new_model, seed) + _DECISION_SECONDS * min(options.max_steps, steps)
    return steps * np.min(rounds[-2:], axis=0) + validations * validation + overhead
