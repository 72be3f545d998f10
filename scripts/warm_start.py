"""Sweep tasks of the family, fit a controller to the sweeps, and save it for `main.py --load`.

The fit starts from the shipped controller of the level. A first fit then steers runs of its own,
and the second learns from those too.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from lrpilot import checkpoint
from lrpilot.errors import UserError, exit_on_user_error, refuse
from lrpilot.fields import COUNT, WHOLE, bad_values, option, take
from lrpilot.flags import FlagParser
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.state import restore, snapshot
from lrpilot.tasks.family.draw import PRETRAINED_EVERY
from main import build_model
from model import ActorCritic
from scripts.supervised.imitate import REAL_COUNT, imitate, informative
from scripts.supervised.library import FIRST_FITTED_SEED, Family
from scripts.supervised.sweep import Sweep

_PRACTICE_COUNT = 0.7  # a task's practice runs, beside its sweep


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """The warm start"""

    tasks: int = option(650, "tasks to sweep; one takes about 5 s of a core", COUNT)
    sweeps: str = option("runs/sweeps", "where sweeps are kept; a second command reuses them")
    updates: int = option(1000, "steps of the fit", COUNT)
    download: bool = option(
        False, "let some tasks fine-tune real networks, from huggingface.co", action="store_true"
    )
    seed: int = option(1, "seeds the fit", WHOLE)
    save_model_dir: str = option("trained_models", "where LRPilot-v0.dat goes")


def main() -> None:
    given, problems = FlagParser(__doc__, WarmStart).read()
    own = take(WarmStart, given)
    refuse(problems + bad_values(own))
    flags = {"seed": own.seed, "save_model_dir": own.save_model_dir, "controls": "all"}
    args, _ = resolve({"family": True, "workers": 1, "gpu_ids": (-1,), **flags})
    if args.latest_path.exists() or args.best_path.exists():
        raise UserError(f"{own.save_model_dir} holds a run. Choose another --save-model-dir.")
    seeds = range(FIRST_FITTED_SEED, FIRST_FITTED_SEED + own.tasks)
    family = Family(Path(own.sweeps), own.download)
    found = zip(seeds, family.sweeps(seeds), strict=True)
    if not (sweeps := {seed: sweep for seed, sweep in found if informative(sweep)}):
        raise UserError("The rate mattered on none of these tasks. Give more --tasks.")
    counts = [REAL_COUNT if own.download and s % PRETRAINED_EVERY == 0 else 1.0 for s in sweeps]

    def fit(runs: list[Sweep], counts: list[float]) -> ActorCritic:
        model = build_model(args)
        restore(checkpoint.load(checkpoint.shipped_for("level")), model, [])
        imitate(model.actor, runs, own.updates, own.seed, counts)
        return model

    torch.set_num_threads(1)
    first = fit([*sweeps.values()], counts)
    runs = [*sweeps.values(), *family.practice(sweeps, first.actor)]
    model = fit(runs, counts + [_PRACTICE_COUNT * count for count in counts])
    torch.nn.init.zeros_(model.critic[-1].weight)  # an untrained critic would only add noise
    checkpoint.save(snapshot(args, model, [], SharedProgress(args)), args.latest_path)
    total = sum(len(sweep.levels) for sweep in runs)
    print(f"Fitted {total} runs of {len(sweeps)} tasks. Wrote {args.latest_path}.")


if __name__ == "__main__":
    exit_on_user_error(main)
