"""Did training help? The trained controller, its start and the untuned default, on paired seeds."""

import dataclasses
import functools
import pickle
import statistics
from collections.abc import Mapping
from typing import Any

from lrpilot.control.actor import Actor
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.playing import plain_batch, play
from lrpilot.intervals import Scores, compare_paired, digits_for
from lrpilot.run.jobs import JobPool
from lrpilot.run.machine import use_device
from lrpilot.run.settings import Settings, env_keywords

FIRST_SEED = 2_000_000  # no test that chooses a checkpoint uses these
ENTRANTS = ("trained", "start", "default")
FEWEST_SEEDS, MOST_SEEDS = 3, 16
_SHARE = 0.25  # of the run's work
# Five seeds give an interval half as wide as three do, which is worth a larger share.
_ENOUGH_SEEDS, _LARGEST_SHARE = 5, 0.4


def seeds_for(episodes: float) -> int:
    """How many a run can afford that has the time for this many episodes."""
    each = episodes / len(ENTRANTS)
    wanted = max(_SHARE * each, min(_LARGEST_SHARE * each, _ENOUGH_SEEDS), FEWEST_SEEDS)
    return int(min(wanted, MOST_SEEDS))


@functools.cache
def _batch(args: Settings, plain: bool) -> EpisodeBatch:
    device, keywords = use_device(args.gpu_of(None)), env_keywords(args.env, args)
    return plain_batch(device, args) if plain else EpisodeBatch(args.env, 1, device, keywords)


def _episode(args: Settings, actor: bytes, seed: int) -> dict[str, Any]:
    controller = pickle.loads(actor)
    return play(_batch(args, controller is None), seed, controller)


class Contest:
    """The baselines of the first seed begin while the trained one is still being chosen."""

    def __init__(self, args: Settings, pool: JobPool, start: Actor, seeds: int) -> None:
        self.args, self.pool, self.seeds = args, pool, range(FIRST_SEED, FIRST_SEED + seeds)
        self.actors = {"start": pickle.dumps(start), "default": pickle.dumps(None)}
        self.results: dict[tuple[str, int], dict[str, Any]] = {}
        self.entered: set[tuple[str, int]] = set()
        self._enter(self.seeds[:1])

    def _enter(self, seeds: range) -> None:
        for key in ((name, seed) for seed in seeds for name in self.actors):
            if key not in self.entered:
                self.entered.add(key)
                job = functools.partial(_episode, self.args, self.actors[key[0]], key[1])
                self.pool.submit(key, job)

    def enter_trained(self, actor: Actor) -> None:
        self.actors["trained"] = pickle.dumps(actor)
        self._enter(self.seeds)

    def collect(self, timeout: float) -> None:
        self.results |= self.pool.finished(timeout)

    @property
    def whole_seeds(self) -> list[int]:
        return [s for s in self.seeds if all((name, s) in self.results for name in ENTRANTS)]

    def record(self) -> dict[str, Any]:
        plays = {name: [self.results[name, seed] for seed in self.whole_seeds] for name in ENTRANTS}

        def each(key: str) -> dict[str, list[Any]]:
            return {name: [played[key] for played in plays[name]] for name in ENTRANTS}

        first, curves = plays["trained"][0], {name: plays[name][0]["curve"] for name in ENTRANTS}
        record = judged(each("objective"), first["objective_name"], first["maximize"])
        return record | {"losses": each("loss"), "curves": curves}


_WORDS = {
    "start": {
        "better": "Training helped: the trained controller is better than its start.",
        "worse": "Training did harm: the trained controller is worse than its start.",
        "unclear": "Training made no clear difference: these seeds cannot tell it from its start.",
    },
    "default": {
        "better": "It beats the untuned default schedule.",
        "worse": "It loses to the untuned default schedule.",
        "unclear": "It is not clearly apart from the untuned default schedule.",
    },
}
_SAME_RUN = (
    "Every seed gave the same result, so these are the figures of one run, with no interval. For "
    "a verdict, let the seed choose the task's first weights or the order of its data."
)


def judged(
    scores: Mapping[str, Scores], objective: str = "loss", maximize: bool = False
) -> dict[str, Any]:
    """The first entrant is "trained". The second, its start if that played, decides the outcome."""
    ours, rivals = scores["trained"], [name for name in ENTRANTS[1:] if name in scores]
    results = {name: compare_paired(ours, scores[name], maximize) for name in rivals}
    finished = {name: [s for s in scores[name] if s is not None] for name in ("trained", *rivals)}
    means = {name: statistics.fmean(values) for name, values in finished.items() if values}
    digits = digits_for(list(means.values()), 4)
    lines = [
        f"Verdict: final validation {objective}{' (higher is better)' * maximize} on {len(ours)} "
        "fresh, paired seeds (95% intervals)"
    ]
    for name, values in finished.items():
        parts = [f"{means[name]:<{digits + 2}.{digits}g}"] if values else []
        if (result := results.get(name)) and result.pairs:
            parts.append(f"trained {'-' if result.ratio is None else '/'} {name} = {result}")
        if diverged := len(ours) - len(values):
            parts.append(f"diverged in {diverged}" + ", which are left out" * bool(values))
        lines.append(f"  {name:9}" + "   ".join(parts).rstrip())
    if results[rivals[0]].same_run:
        lines[0] = lines[0].removesuffix("fresh, paired seeds (95% intervals)") + "seeds"
        lines.append(_SAME_RUN)
    else:
        lines.append(" ".join(_WORDS[name][results[name].outcome] for name in rivals))
    return {
        **{name: means[name] if len(v) == len(ours) else None for name, v in finished.items()},
        **{f"against_{name}": dataclasses.asdict(result) for name, result in results.items()},
        "outcome": results[rivals[0]].outcome,
        "seeds": len(ours),
        "objective": objective,
        "maximize": maximize,
        "scores": dict(scores),
        "message": "\n".join(lines),
    }


def no_result(outcome: str, message: str) -> dict[str, Any]:
    return dict.fromkeys(ENTRANTS) | {"outcome": outcome, "seeds": 0, "message": message}
