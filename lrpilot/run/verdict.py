"""Did training help? The trained controller, its start and the untuned default, on paired seeds."""

import functools
import pickle
import statistics
from collections.abc import Sequence
from typing import Any

from lrpilot.control.actor import Actor
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.playing import plain_batch, play
from lrpilot.intervals import mean_and_margin, paired_ratio
from lrpilot.run.jobs import JobPool
from lrpilot.run.machine import use_device
from lrpilot.run.settings import Settings, env_keywords

FIRST_SEED = 2_000_000  # no test that chooses a checkpoint uses these
ENTRANTS = ("trained", "start", "default")
FEWEST_SEEDS, MOST_SEEDS = 3, 16
_SHARE = 0.25  # of the run's work
# Five seeds give an interval half as wide as three do, which is worth a larger share.
_ENOUGH_SEEDS, _LARGEST_SHARE = 5, 0.4
Losses = Sequence[float | None]  # None where the run diverged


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
        seeds = self.whole_seeds
        losses = {name: [self.results[name, seed]["loss"] for seed in seeds] for name in ENTRANTS}
        shown = {name: self.results[name, seeds[0]]["curve"] for name in ENTRANTS}
        return judged(losses) | {"curves": shown}


def mean_loss(losses: Losses) -> float | None:
    return None if None in losses else statistics.fmean(loss or 0.0 for loss in losses)


def against(ours: Losses, theirs: Losses) -> dict[str, Any]:
    """The outcome is better or worse only where the whole interval says so."""
    ratio, interval = paired_ratio(ours, theirs)
    lead = theirs.count(None) - ours.count(None)
    if interval is not None:
        lead = (interval[1] < 1) - (interval[0] > 1)
    elif None not in (*ours, *theirs):  # losses that are not all positive have no ratio
        gaps = [(b or 0.0) - (a or 0.0) for a, b in zip(ours, theirs, strict=True)]
        gap, margin = mean_and_margin(gaps)
        lead = 0 if margin is None else (gap > margin) - (gap < -margin)
    outcome = "better" if lead > 0 else "worse" if lead < 0 else "unclear"
    return {"outcome": outcome, "ratio": ratio, "interval": interval}


def loss_line(name: str, losses: Losses, result: dict[str, Any] | None = None) -> str:
    mean = mean_loss(losses)
    line = f"  {name:9}" + (f"diverged in {losses.count(None)}" if mean is None else f"{mean:.4f}")
    if result and result["ratio"]:
        line += f"   trained / {name} = {result['ratio']:.3f}"
        line += " ({:.3f} to {:.3f})".format(*result["interval"]) if result["interval"] else ""
    return line


_TRAINING = {
    "better": "Training helped: the trained controller is better than its start.",
    "worse": "Training did harm: the trained controller is worse than its start.",
    "unclear": "Training made no clear difference: these seeds cannot tell it from its start.",
}
DEFAULT_WORDS = {
    "better": "It beats the untuned default schedule.",
    "worse": "It loses to the untuned default schedule.",
    "unclear": "It is not clearly apart from the untuned default schedule.",
}


def judged(losses: dict[str, Any]) -> dict[str, Any]:
    results = {name: against(losses["trained"], losses[name]) for name in ENTRANTS[1:]}
    outcome, count = results["start"]["outcome"], len(losses["trained"])
    lines = [
        f"Verdict: final validation loss on {count} fresh, paired seeds (95% intervals)",
        *(loss_line(name, losses[name], results.get(name)) for name in ENTRANTS),
        f"{_TRAINING[outcome]} {DEFAULT_WORDS[results['default']['outcome']]}",
    ]
    means = {name: mean_loss(losses[name]) for name in ENTRANTS}
    details = {f"against_{name}": result for name, result in results.items()} | {"losses": losses}
    return means | {"outcome": outcome, "seeds": count, "message": "\n".join(lines), **details}


def no_result(outcome: str, message: str) -> dict[str, Any]:
    return dict.fromkeys(ENTRANTS) | {"outcome": outcome, "seeds": 0, "message": message}
