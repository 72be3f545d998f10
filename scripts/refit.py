"""Teach the shipped controller more, and save the result for `main.py --load`.

With --pilot it learns the level for `Pilot`, from sweeps of every task. Otherwise only the kinds
that it gets wrong are swept, and on the others it is held to what it did before.
"""

import copy
import itertools
import sys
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
    TOY_EVERY,
    UNUSUAL_EVERY,
    is_generative,
)
from main import build_model
from scripts.supervised.imitate import REAL_COUNT, imitate
from scripts.supervised.library import FIRST_FITTED_SEED, Family

_TOY_COUNT = 0.4  # they are cheap to sweep, and rare in use


@dataclass(frozen=True, kw_only=True)
class Refit:
    """The refit"""

    pilot: bool = option(False, "for Pilot, and not for PilotLR", action="store_true")
    start: str = option(str(checkpoint.SHIPPED), "the controller to start from")
    tasks: int = option(200, "tasks of the family", COUNT)
    rare: int = option(60, "further tasks of sines, constants or a hovering loss", WHOLE)
    generative: int = option(0, "further tasks that are mostly well trained already", WHOLE)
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
    family = Family(Path(own.sweeps), own.download, own.pilot)
    end = FIRST_FITTED_SEED + own.tasks
    rare = (s for s in itertools.count(end) if s % UNUSUAL_EVERY == 0 or s % HOVERING_EVERY == 0)
    seeds = [*range(FIRST_FITTED_SEED, end), *itertools.islice(rare, own.rare)]
    delicate = (s for s in itertools.count(3 * end) if is_generative(s) and s % PRETRAINED_EVERY)
    seeds += itertools.islice(delicate, own.generative)
    toys = (s for s in itertools.count(2 * end) if s % TOY_EVERY == 0 and s % PRETRAINED_EVERY)
    seeds += itertools.islice(toys, own.toys)
    sweeps = dict(zip(seeds, family.sweeps(seeds, start.actor), strict=True))
    real = [own.download and seed % PRETRAINED_EVERY == 0 for seed in seeds]
    runs, counts = list(sweeps.values()), [REAL_COUNT if is_real else 1.0 for is_real in real]
    counts[len(seeds) - own.toys :] = [_TOY_COUNT] * own.toys
    imitate(
        (model := copy.deepcopy(start)).actor, runs, own.updates, 1, counts, start.actor, own.rate
    )
    if again := dict(list(sweeps.items())[: own.practice]):
        runs, counts = runs + family.practice(again, model.actor), counts + counts[: len(again)]
        imitate(
            (model := copy.deepcopy(start)).actor,
            runs,
            own.updates,
            1,
            counts,
            start.actor,
            own.rate,
        )
    checkpoint.save(snapshot(args, model, [], SharedProgress(args)), args.latest_path)
    print(f"Fitted {sum(len(run.levels) for run in runs)} runs. Wrote {args.latest_path}.")


if __name__ == "__main__":
    exit_on_user_error(main)
