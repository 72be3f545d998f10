"""Teach the shipped controller more, and save the result for `main.py --load`.

Only the kinds of task that --sweep names are swept. On the others it is held to what it did before.
"""

import copy
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from lrpilot import checkpoint
from lrpilot.errors import UserError, exit_on_user_error, refuse
from lrpilot.fields import COUNT, POSITIVE, WHOLE, bad_values, option, take
from lrpilot.flags import FlagParser
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.state import restore, snapshot
from lrpilot.tasks.family.draw import (
    HOVERING_EVERY,
    PRETRAINED_EVERY,
    UNUSUAL_EVERY,
    kind_of,
)
from main import build_model
from model import ActorCritic
from scripts.supervised.imitate import REAL_COUNT, imitate
from scripts.supervised.library import FIRST_FITTED_SEED, KINDS, Family

_TOY_COUNT = 0.4  # they are cheap to sweep, and rare in use


@dataclass(frozen=True, kw_only=True)
class Refit:
    """The refit"""

    pilot: bool = option(False, "for Pilot, and not for PilotLR", action="store_true")
    start: str = option(str(checkpoint.SHIPPED), "the controller to start from")
    sweep: tuple[str, ...] = option(
        KINDS[1:],
        "kinds of task; unusual are sines, constants, toys and a hovering loss",
        (lambda names: set(names) <= set(KINDS), "among " + ", ".join(KINDS)),
        nargs="+",
    )
    tasks: int = option(200, "tasks of the family", COUNT)
    rare: int = option(60, "further tasks of sines, constants or a hovering loss", WHOLE)
    generative: int = option(0, "further tasks that are mostly well trained already", WHOLE)
    tables: int = option(0, "further tasks of embedding tables", WHOLE)
    toys: int = option(100, "further tasks of toy networks", WHOLE)
    sweeps: str = option("runs/sweeps", "where sweeps are kept; a second command reuses them")
    updates: int = option(300, "steps of the fit", COUNT)
    rate: float = option(5e-4, "of the fit", POSITIVE)
    practice: int = option(
        0, "tasks on which a first fit steers, for a second to learn from", WHOLE
    )
    download: bool = option(
        False, "let some tasks fine-tune real networks, from huggingface.co", action="store_true"
    )
    save_model_dir: str = option("trained_models", "where LRPilot-v0.dat goes")


def _seeds(own: Refit) -> list[int]:
    """The toys come last."""
    end = FIRST_FITTED_SEED + own.tasks

    def further(first: int, kind: str, count: int) -> Iterator[int]:
        fitting = (s for s in itertools.count(first) if kind_of(s) == kind and s % PRETRAINED_EVERY)
        return itertools.islice(fitting, count)

    rare = (s for s in itertools.count(end) if s % UNUSUAL_EVERY == 0 or s % HOVERING_EVERY == 0)
    return [
        *range(FIRST_FITTED_SEED, end),
        *itertools.islice(rare, own.rare),
        *further(3 * end, "generative", own.generative),
        *further(4 * end, "table", own.tables),
        *further(2 * end, "toy", own.toys),
    ]


def main() -> None:
    given, problems = FlagParser(__doc__, Refit).read()
    own = take(Refit, given)
    refuse(problems + bad_values(own))
    flags = {"save_model_dir": own.save_model_dir, "controls": "all", "family": True}
    flags |= {"trainee_optimizer": "pilot"} if own.pilot else {}
    args, _ = resolve({"workers": 1, "gpu_ids": (-1,), **flags})
    if args.latest_path.exists() or args.best_path.exists():
        raise UserError(f"{own.save_model_dir} holds a run. Choose another --save-model-dir.")
    torch.set_num_threads(1)
    restore(checkpoint.load(own.start), start := build_model(args), [])
    family, seeds = Family(Path(own.sweeps), own.download, own.pilot, own.sweep), _seeds(own)
    sweeps = dict(zip(seeds, family.sweeps(seeds, start.actor), strict=True))
    real = [own.download and seed % PRETRAINED_EVERY == 0 for seed in seeds]
    runs, counts = list(sweeps.values()), [REAL_COUNT if is_real else 1.0 for is_real in real]
    counts[len(seeds) - own.toys :] = [_TOY_COUNT] * own.toys

    def fitted() -> ActorCritic:
        model = copy.deepcopy(start)
        imitate(model.actor, runs, own.updates, 1, counts, start.actor, own.rate)
        return model

    model = fitted()
    if again := {s: one for s, one in list(sweeps.items())[: own.practice] if len(one.losses)}:
        runs += family.practice(again, model.actor)
        counts += [counts[seeds.index(seed)] for seed in again]
        model = fitted()
    checkpoint.save(snapshot(args, model, [], SharedProgress(args)), args.latest_path)
    print(f"Fitted {sum(len(run.levels) for run in runs)} runs. Wrote {args.latest_path}.")


if __name__ == "__main__":
    exit_on_user_error(main)
