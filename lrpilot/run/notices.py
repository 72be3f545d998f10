"""What a run says first and last: what it will do, what it wrote, and what to do next."""

import math
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from lrpilot.envs import ENV_IDS
from lrpilot.fields import flag_name
from lrpilot.flags import as_words
from lrpilot.launch import TRAINER_FOLDER
from lrpilot.run.cost import LONG_SECONDS
from lrpilot.run.inheritance import to_be_named
from lrpilot.run.options import FEWEST_EPISODES
from lrpilot.run.plan import Plan
from lrpilot.run.records import hidden, is_secret, shareable

# With these, a second start would not go on from where the first one ended.
_ONLY_AT_FIRST = ("load_model_dir", "overwrite", "from_scratch")


def opening(plan: Plan, origin: str, ranks: Sequence[int]) -> str:
    args = plan.args
    gpus = sorted({args.gpu_of(rank) for rank in ranks})
    places = ", ".join("the CPU" if gpu < 0 else f"GPU {gpu}" for gpu in gpus)
    limits = [f"{args.max_episodes} episodes"] if args.max_episodes else []
    limits += [f"{args.max_time:g} s"] if args.max_time not in (None, math.inf) else []
    if runs := args.target_runs:
        least = f" (at least {FEWEST_EPISODES} episodes)" * (not args.max_target_runs)
        limits.append(f"the CPU time of {runs:g} run{'s' * (runs != 1)} of the target{least}")
    cost = ""
    if plan.estimate and (plan.target or plan.estimate.seconds >= LONG_SECONDS):
        cost = "\n" + plan.estimate.message(args)
    length = f"An episode has {args.steps} steps (--steps). " * bool(args.steps)
    if args.steps_range:
        length = "An episode has {} to {} steps (--steps-range). ".format(*args.steps_range)
    return (
        f"Training on {args.env}{f' ({args.trainee})' * (args.env in ENV_IDS)}, {origin}.\n"
        + f"The target is {plan.target}.\n" * bool(plan.target)
        + length
        + f"{args.workers} worker{'s' * (args.workers > 1)} on {places}, for "
        f"{' or '.join(limits) or 'as long as you like'}. Ctrl-C stops and saves.{cost}"
    )


def _command(name: str, *words: object) -> str:
    """One that runs from here, however this one was started."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    script = {"train": "main.py", "test": "test.py"}.get(name)
    start = [python, "-m", "lrpilot", name]
    if "LRPILOT_COMMAND" in os.environ and shutil.which("lrpilot"):
        start = ["lrpilot", name]
    elif (TRAINER_FOLDER / "lrpilot").is_dir():  # a checkout, which may not be installed
        if Path.cwd() == TRAINER_FOLDER:
            start = [python, script] if script else start
        elif script:
            start = [python, str(TRAINER_FOLDER / script)]
        else:
            start = ["env", f"PYTHONPATH={TRAINER_FOLDER}", *start]
    return shlex.join([*start, *map(str, words)])


def _how_to_resume(plan: Plan) -> str:
    given, dropped = plan.given, [key for key in _ONLY_AT_FIRST if key in plan.given]
    if plan.from_python:
        return ", without ".join(["the same call with load=True", *dropped])
    if "TORCHELASTIC_RUN_ID" in os.environ or any(map(is_secret, plan.args.env_kwargs or ())):
        return ", without ".join(["the same command with --load", *map(flag_name, dropped)])
    kept = {key: value for key, value in given.items() if key not in dropped}
    return _command("train", *as_words(kept | {"load": True}))


def closing(plan: Plan, result: Path | None, recommended: bool) -> str:
    """`result` is the checkpoint that training has changed, if there is one."""
    args, steps = plan.args, {}
    files = {"latest": args.latest_path, "best": args.best_path}
    files |= {"log": args.log_path, "metrics": args.metrics_path}
    if result and not any(map(callable, args.tasks)):
        named = to_be_named({key: getattr(args, key) for key in shareable(vars(args))})
        if pairs := named.get("env_kwargs"):
            named["env_kwargs"] = tuple(hidden(p) if is_secret(p) else p for p in pairs)
        steps["test"] = _command("test", result, *as_words(named))
    steps |= {"draw": _command("report", args.metrics_path), "resume": _how_to_resume(plan)}
    if result and recommended and args.for_pilot:
        steps["use"] = f"Pilot(model, total_steps=n, checkpoint={str(result)!r})"
    elif result and recommended and args.env in ENV_IDS:
        if args.controls == "all":
            steps["build"] = "the optimizer from lrpilot.param_groups(model)"
        steps["use"] = f"PilotLR(optimizer, total_steps=n, checkpoint={str(result)!r})"
    wrote = [f"  {name:8}{path}" for name, path in files.items() if path.exists()]
    return "\n".join(["Wrote", *wrote, "Next", *(f"  {k:8}{text}" for k, text in steps.items())])
