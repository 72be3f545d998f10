"""Loads what a run starts from, and takes over the files of an earlier one."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lrpilot import checkpoint
from lrpilot.errors import UserError
from lrpilot.run.inheritance import keep_places
from lrpilot.run.plan import Plan
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import Settings
from lrpilot.run.state import restore, same_test


def load_start(
    plan: Plan, model: Any, optimizers: Sequence[Optimizer], progress: SharedProgress
) -> str:
    """Returns the start, in words."""
    args = plan.args
    if args.fine_tunes:
        restore(checkpoint.load(checkpoint.shipped_for(args.controls, args.for_pilot)), model, [])
        return "fine-tuning the shipped controller" + " of Pilot" * args.for_pilot
    if plan.loaded is not None and args.load:
        restore(plan.loaded, model, optimizers)
        progress.resume(plan.loaded, same_budget=plan.restarted)
        source = "this job" if plan.restarted else args.load_path
        return f"resuming after {plan.loaded['episodes']} episodes of {source}"
    if plan.loaded is not None:
        try:
            model.actor.inherit_statistics(checkpoint.actor_of(plan.loaded))
        except ValueError:
            raise UserError(
                f"{args.load_path} has other observations. Drop --load-rms-data."
            ) from None
    return "from scratch"


def take_over_files(args: Settings, state: dict[str, Any], progress: SharedProgress) -> list[str]:
    """Saves `state` as the latest, and only then removes anything. Returns what to tell the user.

    The best file, not the latest, knows the best score: it may be the newer of the two.
    """
    source, best, notes = args.load_path.with_name(args.best_path.name), None, []
    in_place = args.load and source.resolve() == args.best_path.resolve()
    try:
        best = checkpoint.load(source) if args.load and source.exists() else None
    except UserError:
        notes.append(f"{source} cannot be read, so the run goes on without its best score.")
    if best is not None and same_test(best, args):
        progress.best_score = best.get("best_score")
    checkpoint.save(state | {"best_score": progress.best_score}, args.latest_path)
    keep_places(args)
    if notes and in_place:
        notes[0] += f" It is set aside as {source.replace(f'{source}.damaged')}."
    if best is not None and not in_place:
        checkpoint.save(best, args.best_path)
    if args.overwrite and not in_place:
        for path in (args.log_path, args.metrics_path, *([args.best_path] * (best is None))):
            path.unlink(missing_ok=True)
    return notes
