"""Decides what a run starts from and where it may write, before anything is spawned or changed."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrpilot import checkpoint
from lrpilot.errors import UserError
from lrpilot.fields import flag_name
from lrpilot.files import claim_folder
from lrpilot.loggers import missing_extras
from lrpilot.run.cluster import Cluster
from lrpilot.run.machine import gpu_problems
from lrpilot.run.settings import Settings, inherited, resolve


@dataclass
class Plan:
    args: Settings
    problems: list[str] = field(default_factory=list)
    loaded: dict[str, Any] | None = None  # for --load or --load-rms-data
    restarted: bool = False  # by torchrun, so the budget goes on


def plan_run(given: dict[str, Any], cluster: Cluster, held: contextlib.ExitStack) -> Plan:
    """The folders' locks are put on `held`."""
    plan = Plan(resolve(given)[0])
    try:
        _find_checkpoint(plan, cluster)
        if plan.restarted:
            given = given | {"load": True, "load_model_dir": None}
            given |= {"from_scratch": False, "overwrite": False}
        if plan.loaded is not None and given.get("load"):
            plan.problems += _misfits(plan.loaded["settings"], given)
            given = inherited(plan.loaded, given) | given
    except UserError as error:
        plan.problems.append(str(error))
    args, problems = resolve(given)
    plan.args = args
    plan.problems += problems + gpu_problems(args.gpu_ids)
    if cluster.leads:
        plan.problems += missing_extras(args.tensorboard_logger, args.wandb)
        try:
            _claim_folders(args, held, create=not plan.problems)
        except UserError as error:
            plan.problems.append(str(error))
    return plan


def _find_checkpoint(plan: Plan, cluster: Cluster) -> None:
    """Whichever machine has it leads, and sends it to the others."""
    args = plan.args
    if cluster.job is not None:
        own = checkpoint.load(args.latest_path) if args.latest_path.exists() else None
        cut_short = own is not None and own.get("unfinished_job") == cluster.job
        resumes = cluster.is_restart() or not args.overwrite
        plan.loaded = cluster.elect(own if cut_short and resumes else None)
        plan.restarted = plan.loaded is not None
    if not plan.restarted and (args.load or args.load_rms_data):
        here = cluster.size == 1 or args.load_path.exists()
        plan.loaded = cluster.elect(checkpoint.load(args.load_path) if here else None)
        if plan.loaded is None:
            raise UserError(f"No machine has {args.load_path}. Check --load-model-dir.")


def _misfits(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    return [
        f"{flag_name(key)} is {given[key]}, but the checkpoint has {stored.get(key)}. Leave the "
        "flag out, or start a new run."
        for key in ("model", "hidden_size", "optimizer")
        if key in given and given[key] != stored.get(key)
    ]


def _claim_folders(args: Settings, held: contextlib.ExitStack, create: bool) -> None:
    locks = {
        "--save-model-dir": Path(args.save_model_dir, ".lock"),
        "--log-dir": Path(args.log_dir, f".{args.name}.lock"),
    }
    for flag, path in locks.items():
        if create or path.parent.exists():
            held.enter_context(claim_folder(path, flag))
    in_place = args.load and args.load_path.resolve() == args.latest_path.resolve()
    existing = [path for path in (args.latest_path, args.best_path) if path.exists()]
    if existing and not in_place and not args.overwrite:
        resume = "" if args.load else "--load to resume it, "
        raise UserError(
            f"{existing[0]} is from an earlier run. Add {resume}--overwrite to replace it, or "
            "choose another --save-model-dir."
        )
