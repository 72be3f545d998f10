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
from lrpilot.run.cost import Estimate
from lrpilot.run.inheritance import inherited
from lrpilot.run.machine import gpu_problems
from lrpilot.run.settings import Settings, for_new_run, resolve
from lrpilot.tasks.options import overruled

_UNNAMED_JOB = "none"  # torchrun's --rdzv-id when none is given
_SAME_EVERYWHERE = (
    "env",
    "model",
    "hidden_size",
    "memory",
    "algo",
    "controls",
    "load",
    "max_time",
    "max_episodes",
    "max_target_runs",
)


@dataclass
class Plan:
    args: Settings
    given: dict[str, Any] = field(default_factory=dict)
    from_python: bool = False
    problems: list[str] = field(default_factory=list)
    loaded: dict[str, Any] | None = None  # for --load or --load-rms-data
    restarted: bool = False  # by torchrun, so the budget goes on
    finished: bool = False  # before that restart, so there is nothing to do
    notes: list[str] = field(default_factory=list)  # to be shown at the start
    objective: str = "loss"  # the task's, by name
    target: str | None = None  # in words
    machines: int = 1
    estimate: Estimate | None = None
    timing_seconds: float = 0.0  # that the estimate took


def plan_run(given: dict[str, Any], cluster: Cluster, held: contextlib.ExitStack) -> Plan:
    """The folders' locks are put on `held`."""
    plan = Plan(resolve(given)[0], given, notes=overruled(given), machines=cluster.size)
    _find_checkpoint(plan, cluster)
    if plan.finished:
        return plan
    try:
        if plan.restarted:
            given = given | {"load": True, "load_model_dir": None}
            given |= {"from_scratch": False, "overwrite": False}
        if plan.loaded is not None and given.get("load"):
            plan.problems += _misfits(plan.loaded["settings"], given)
            plan.notes += _dropped_target(plan.loaded["settings"], given)
            source = plan.args.latest_path if plan.restarted else plan.args.load_path
            given = inherited(plan.loaded, given, source) | given
        elif not given.get("load"):
            given = for_new_run(given)
    except UserError as error:
        plan.problems.append(str(error))
    args, problems = resolve(given)
    plan.args = args
    if args.for_pilot and args.controls != "all" and not args.task:
        plan.problems.append("Pilot is steered by all controls. Give --controls all.")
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
    latest = _left_by_this_job(args.latest_path, args, cluster)
    spare = _left_by_this_job(spare_path(args), args, cluster)
    plan.finished = any(cluster.gather(bool(latest and latest.get("finished_job"))))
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


def _left_by_this_job(path: Path, args: Settings, cluster: Cluster) -> dict[str, Any] | None:
    """The checkpoint at `path`, if an earlier attempt of this torchrun job left it."""
    if cluster.job is None:
        return None
    try:
        state = checkpoint.load(path)
    except UserError:  # a damaged file is then refused like any earlier run's
        return None
    same_agent = any(agent in state.get("agents", ()) for agent in cluster.agents)
    named = cluster.job != _UNNAMED_JOB
    requeued = named and int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
    if state.get("finished_job") == cluster.job:
        return state if same_agent or requeued else None
    # One machine keeps its agent through restarts, so there a new one is a new run, or a requeue.
    replaced = (requeued or (named and cluster.size > 1)) and not args.overwrite
    return (
        state if state.get("unfinished_job") == cluster.job and (same_agent or replaced) else None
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


def _dropped_target(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """A stored file never chooses code, and training can go on without its target."""
    if not stored.get("target") or given.get("target"):
        return []
    return [f"Note: the verdict leaves out the target {stored['target']!r}. For it, add --target."]


def _claim_folders(args: Settings, held: contextlib.ExitStack, create: bool) -> None:
    locks = {
        "--save-model-dir": Path(args.save_model_dir, ".lock"),
        "--log-dir": Path(args.log_dir, f".{args.name}.lock"),
    }
    for flag, path in locks.items():
        if create or path.parent.exists():
            held.enter_context(claim_folder(path, flag))
    in_place = args.load and args.load_path.resolve() == args.latest_path.resolve()
    existing = next((path for path in (args.latest_path, args.best_path) if path.exists()), None)
    if existing is None or in_place or args.overwrite:
        return
    if existing != args.latest_path:
        cure = "Add --overwrite to replace it,"
    elif args.load_path.resolve() == args.latest_path.resolve():
        cure = "Add --load to resume it, --overwrite to replace it,"
    else:  # it has probably grown from the one to be loaded, and replacing it would lose that work
        cure = "Leave out --load-model-dir" + " and add --load" * (not args.load) + " to resume it,"
    raise UserError(
        f"{existing} is from an earlier run. {cure} or choose another --save-model-dir."
    )
