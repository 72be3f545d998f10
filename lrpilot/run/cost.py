"""What a run will cost, in minutes and in runs of its target, before it starts."""

import math
from dataclasses import dataclass

from lrpilot.run import verdict
from lrpilot.run.machine import cores
from lrpilot.run.options import FEWEST_EPISODES
from lrpilot.run.settings import Settings
from lrpilot.run.timing import Seconds

LONG_SECONDS = 60.0  # a shorter job without a target is not worth an estimate


@dataclass(frozen=True)
class Estimate:
    """A run is one of the target, or without a target a mean episode. What is unknown is None."""

    run_seconds: float
    run_cpu_seconds: float
    episodes: float | None
    training_seconds: float | None
    training_runs: float | None
    verdict_seconds: float
    verdict_runs: int

    @property
    def seconds(self) -> float:
        return (self.training_seconds or math.inf) + self.verdict_seconds

    def message(self, args: Settings) -> str:
        of = "of the target" if args.has_target else "of the task"
        training = "until it is stopped" if not args.max_episodes else "not timed for the family"
        if self.training_seconds is not None:
            training = f"{_minutes(self.training_seconds)}, {_about(self.training_runs)} runs {of}"
        if self.episodes and args.has_target:
            training += f", in {_about(self.episodes)} episodes"
        lines = [
            f"Estimated cost, from a few timed steps (a run {of} takes "
            f"{_about(self.run_cpu_seconds)} CPU seconds):",
            f"  training  {training}",
            f"  verdict   {_minutes(self.verdict_seconds)}, {self.verdict_runs} runs {of}",
        ]
        return "\n".join(lines[: 2 + bool(self.verdict_runs)])


def _about(value: float | None) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def _minutes(seconds: float) -> str:
    return f"{_about(max(round(seconds / 60, 1), 0.1))} min"


def estimate(args: Settings, episode: Seconds | None, run: Seconds, machines: int = 1) -> Estimate:
    """`episode` is None for the family, whose tasks differ too much to be timed by a few."""
    workers, limit = min(args.workers, cores()) * machines, args.max_time or math.inf
    # An episode gains from the company of a worker's others, but is not free.
    wall, cpu = (value / math.sqrt(args.num_envs) for value in episode or run)
    episodes = (args.max_episodes if episode else None) or math.inf
    if args.target_runs:
        least = FEWEST_EPISODES if episode and not args.max_target_runs else 0
        episodes = min(episodes, max(args.target_runs * run.cpu / cpu, least))
    entrants, seeds = verdict.size_for(args, min(episodes, limit * workers / wall))
    runs = len(entrants) * seeds
    closing = math.ceil(runs / verdict.judges_for(args)) * run.wall
    seconds = min(episodes * wall / workers, max(limit - closing, 1e-9))
    if seconds == math.inf:
        return Estimate(*run, None, None, None, closing, runs)
    episodes = seconds * workers / wall
    return Estimate(*run, episode and episodes, seconds, episodes * cpu / run.cpu, closing, runs)
