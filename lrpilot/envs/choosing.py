"""The tasks that an environment draws from, and which of them a seed plays, for how long."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from lrpilot.envs.options import EnvOptions
from lrpilot.errors import UserError
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.making import make_task

_WHICH, _LENGTH = 101, 102  # streams apart from those that the seed gives to the trainee


def make_tasks(options: EnvOptions, device: torch.device) -> list[BaseTask]:
    """Each is loaded and tried once. The family draws its own."""
    each = [dataclasses.replace(options, task=task) for task in options.tasks]
    each += [dataclasses.replace(options, width=width) for width in options.stand_in_widths or ()]
    length = (options.max_steps, options.update_freq)
    tasks = [make_task(one, device, *length) for one in each or [options]]
    if len(tasks) > 1:
        refuse_mixed_optimizers([(task.name, task.traits.is_pilot) for task in tasks])
    if len(turned := {task.maximize: task.name for task in tasks}) > 1:
        raise UserError(
            f"{turned[True]} maximises its metric and {turned[False]} does not, so their results "
            "cannot be pooled. Negate one metric."
        )
    return tasks


def refuse_mixed_optimizers(uses_pilot: Sequence[tuple[str, bool]]) -> None:
    if len(names := {uses: name for name, uses in uses_pilot}) > 1:
        raise UserError(
            f"{names[True]} uses Pilot and {names[False]} does not, and one controller cannot "
            "steer both. Give Pilot to all of them, or to none."
        )


def episode_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def which_task(seed: int, count: int) -> int:
    return int(np.random.default_rng([seed, _WHICH]).integers(count))


def seeds_in_turn(first: int, count: int, tasks: int) -> list[int]:
    """Seeds for `reset`, from `first` up, that play each of so many tasks in turn."""
    seeds = itertools.count(first)

    def task_of(seed: int) -> int:
        return which_task(episode_seed(np.random.default_rng(seed)), tasks)

    return [next(seed for seed in seeds if task_of(seed) == i % tasks) for i in range(count)]


def mean_steps(task: BaseTask, options: EnvOptions) -> float:
    low, high = options.steps_range or (task.steps, task.steps)
    return low if low == high else (high - low) / math.log(high / low)


def at_drawn_length(task: BaseTask, seed: int, options: EnvOptions) -> BaseTask:
    """Log-uniform within `steps_range`, both ends included."""
    if options.steps_range is None:
        return task
    low, high = options.steps_range
    drawn = np.random.default_rng([seed, _LENGTH]).uniform(math.log(low), math.log(high + 1))
    return task.lasting(min(max(int(math.exp(drawn)), low), high))
