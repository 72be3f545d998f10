"""Decides what a run starts from and where it may write, before anything is spawned or changed."""

import contextlib
import os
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
from lrpilot.run.settings import Settings, for_new_run, inherited, resolve
from lrpilot.tasks.options import overruled

_UNNAMED_JOB = "none"  # torchrun's --rdzv-id when none is given
_SAME_EVERYWHERE = (
    "env",
    "model",
    "hidden_size",
    "algo",
    "controls",
    "load",
    "max_time",
    "max_episodes",
)


@dataclass
class Plan:
    args: Settings
    problems: list[str] = field(default_factory=list)
    loaded: dict[str, Any] | None = None  # for --load or --load-rms-data
    restarted: bool = False  # by torchrun, so the budget goes on
    notes: list[str] = field(default_factory=list)  # to be shown at the start


def plan_run(given: dict[str, Any], cluster: Cluster, held: contextlib.ExitStack) -> Plan:
    """The folders' locks are put on `held`."""
    plan = Plan(resolve(given)[0], notes=overruled(given))
    _find_checkpoint(plan, cluster)
    try:
        if plan.restarted:
            given = given | {"load": True, "load_model_dir": None}
            given |= {"from_scratch": False, "overwrite": False}
        if plan.loaded is not None and given.get("load"):
            plan.problems += _misfits(plan.loaded["settings"], given)
            given = inherited(plan.loaded, given) | given
        elif not given.get("load"):
            given = for_new_run(given)
    except UserError as error:
        plan.problems.append(str(error))
    args, problems = resolve(given)
    plan.args = args
    plan.problems += problems + gpu_problems(args.gpu_ids) + _disagreements(args, cluster)
    if cluster.leads:
        plan.problems += missing_extras(args.tensorboard_logger, args.wandb)
        try:
            _claim_folders(args, held, create=not plan.problems)
        except UserError as error:
            plan.problems.append(str(error))
    return plan


def spare_path(args: Settings) -> Path:
    return args.latest_path.with_name(f".{args.name}.spare")


def _find_checkpoint(plan: Plan, cluster: Cluster) -> None:
    """Every machine makes the same collective calls here, whatever its flags and files."""
    args = plan.args
    latest = _unfinished(args.latest_path, args, cluster)
    spare = _unfinished(spare_path(args), args, cluster)
    plan.loaded = _furthest(max(latest, spare, key=_reach), latest, cluster)
    plan.restarted = plan.loaded is not None
    if plan.restarted:
        return
    wanted, own = args.load or args.load_rms_data, None
    try:
        if wanted and (cluster.size == 1 or args.load_path.exists()):
            own = checkpoint.load(args.load_path)
    except UserError as error:
        plan.problems.append(str(error))
    loaded = _furthest(own, own, cluster)
    plan.loaded = loaded if wanted else None
    if wanted and loaded is None and not plan.problems:
        plan.problems.append(f"No machine can load {args.load_path}. Check --load-model-dir.")


def _unfinished(path: Path, args: Settings, cluster: Cluster) -> dict[str, Any] | None:
    """The checkpoint at `path`, if an earlier attempt of this torchrun job left it."""
    if cluster.job is None:
        return None
    try:
        state = checkpoint.load(path)
    except UserError:  # a damaged file is then refused like any earlier run's
        return None
    same_agent = any(agent in state.get("agents", ()) for agent in cluster.agents)
    # One machine keeps its agent through restarts, so there a new one is a new run, or a requeue.
    replaceable = cluster.size > 1 or int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
    requeued = replaceable and cluster.job != _UNNAMED_JOB and not args.overwrite
    return (
        state if state.get("unfinished_job") == cluster.job and (same_agent or requeued) else None
    )


def _reach(state: dict[str, Any] | None) -> int:
    return -1 if state is None else state["updates"]


def _furthest(
    own: dict[str, Any] | None, on_record: dict[str, Any] | None, cluster: Cluster
) -> dict[str, Any] | None:
    """The furthest of the machines' `own`.

    Ranks can change on a restart, so the lead goes to the machine with the furthest `on_record`:
    the best checkpoint and the logs lie beside that one.
    """
    reaches = cluster.gather((_reach(on_record), _reach(own)))
    cluster.leader = reaches.index(max(reaches))
    return cluster.broadcast(own, max(range(cluster.size), key=lambda rank: reaches[rank][1]))


def _disagreements(args: Settings, cluster: Cluster) -> list[str]:
    machines = cluster.gather([getattr(args, key) for key in _SAME_EVERYWHERE])
    return [
        f"{flag_name(key)} differs between the machines: {', '.join(map(str, values))}. Give "
        "them the same."
        for key, *values in zip(_SAME_EVERYWHERE, *machines, strict=True)
        if len(set(values)) > 1
    ]


def _misfits(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    return [
        f"{flag_name(key)} is {given[key]}, but the checkpoint has {stored.get(key)}. Leave the "
        "flag out, or start a new run."
        for key in ("model", "hidden_size", "optimizer", "controls")
        if key in given and given[key] not in (stored.get(key), "all")  # a level can gain the rest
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
