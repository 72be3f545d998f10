"""Looks over the tasks and the target before any training: what they are, and what they cost."""

import dataclasses
import functools
import math
import time

import torch

from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.choosing import refuse_mixed_optimizers
from lrpilot.errors import UserError
from lrpilot.run import cost, verdict
from lrpilot.run.jobs import JobPool
from lrpilot.run.machine import threads_each
from lrpilot.run.plan import Plan
from lrpilot.run.settings import Settings, env_keywords
from lrpilot.run.timing import Seconds, time_episode

_LARGEST_SHARE = 0.75  # of --max-time, for the verdict on a target


def survey(plan: Plan, batch: EpisodeBatch) -> None:
    """Notes in the `plan` what it finds. `batch` holds the training tasks, on the CPU."""
    args, tasks = plan.args, batch.tasks.get(batch.options[0], [])
    if tasks:
        plan.objective = tasks[0].objective_name
    if args.task:  # which overrules the flag
        kind = "pilot" if tasks[0].traits.is_pilot else Settings.trainee_optimizer
        plan.args = args = dataclasses.replace(args, trainee_optimizer=kind)
    target = None
    if args.has_target:
        target = EpisodeBatch(args.env, 1, "cpu", env_keywords(args.env, args.on_target))
        (real,) = target.tasks[target.options[0]]
        trained_on = (args.trainee, args.trainee_optimizer == "pilot")
        refuse_mixed_optimizers([trained_on, (f"{real.name} (the target)", real.traits.is_pilot)])
        plan.target, tasks = real.title, [*tasks, real]
    plan.notes += dict.fromkeys(note for task in tasks for note in task.notes)
    may_be_long = (args.max_time or math.inf) >= cost.LONG_SECONDS
    if not plan.problems and (target or (tasks and may_be_long)):
        began = time.monotonic()
        episode = None if args.family else _time(args, batch)
        run = _time(args.on_target, target) if target else episode
        assert run is not None
        plan.estimate = cost.estimate(args, episode, run, plan.machines)
        plan.timing_seconds = time.monotonic() - began
        if target and args.max_time:
            _check_time(plan.estimate, args.max_time)


def _time(args: Settings, batch: EpisodeBatch) -> Seconds:
    """As a worker would run it. A GPU's context would stay for as long as the parent does."""
    if args.gpu_of(None) < 0:
        torch.set_num_threads(threads_each(args.workers))
        return time_episode(batch)
    with JobPool(args.workers) as pool:
        pool.submit("seconds", functools.partial(_time_on_device, args))
        return pool.finished()["seconds"]


def _time_on_device(args: Settings) -> Seconds:
    return time_episode(verdict.batch_for(args, plain=False))


def _check_time(estimate: cost.Estimate, max_time: float) -> None:
    if estimate.verdict_seconds > _LARGEST_SHARE * max_time:
        raise UserError(
            f"--max-time is {max_time:g}, but the verdict's {estimate.verdict_runs} runs of the "
            f"target alone take about {estimate.verdict_seconds:.0f} s. Give it "
            f"{math.ceil(2 * estimate.verdict_seconds)} or more, or fewer --verdict-runs "
            "(0 is none)."
        )
