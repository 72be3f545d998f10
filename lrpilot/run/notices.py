"""What a run says first and last: what it will do, what it wrote, and what to do next."""

import math
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from lrpilot.envs import ENV_IDS
from lrpilot.run.settings import Settings


def opening(args: Settings, origin: str, ranks: Sequence[int]) -> str:
    task = args.task or ("the task family" if args.family else None)
    task = task or f"{args.architecture} on {args.dataset}"
    gpus = sorted({args.gpu_of(rank) for rank in ranks})
    places = ", ".join("the CPU" if gpu < 0 else f"GPU {gpu}" for gpu in gpus)
    limits = [f"{args.max_episodes} episodes"] if args.max_episodes else []
    limits += [f"{args.max_time:g} s"] if args.max_time not in (None, math.inf) else []
    return (
        f"Training on {args.env}{f' ({task})' * (args.env in ENV_IDS)}, {origin}.\n"
        + f"An episode has {args.steps} steps (--steps). " * bool(args.steps)
        + f"{args.workers} worker{'s' * (args.workers > 1)} on {places}, for "
        f"{' or '.join(limits) or 'as long as you like'}. Ctrl-C stops and saves."
    )


def _commands() -> tuple[str, str]:
    """Those for `test` and for `report` that run from here, however this one was started."""
    root = Path(__file__).resolve().parents[2]
    if "LRPILOT_COMMAND" in os.environ and shutil.which("lrpilot"):
        return "lrpilot test", "lrpilot report"
    python = "python" if shutil.which("python") == sys.executable else shlex.quote(sys.executable)
    script, module = root / "test.py", f"{python} -m lrpilot"
    if not script.exists():
        return f"{module} test", f"{module} report"
    if root == Path.cwd():
        return f"{python} test.py", f"{module} report"
    where = shlex.quote(str(root))
    return f"{python} {shlex.quote(str(script))}", f"PYTHONPATH={where} {module} report"


def closing(args: Settings, result: Path | None, recommended: bool) -> str:
    """`result` is the checkpoint that training has changed, if there is one."""
    files = {"latest": args.latest_path, "best": args.best_path}
    files |= {"log": args.log_path, "metrics": args.metrics_path}
    test, report = _commands()
    steps = {"test": f"{test} {shlex.quote(str(result))}"} if result else {}
    steps["draw"] = f"{report} {shlex.quote(str(args.metrics_path))}"
    steps["resume"] = "the same command with --load"
    if result and recommended and args.env in ENV_IDS:
        if args.controls == "all":
            steps["build"] = "the optimizer from lrpilot.param_groups(model)"
        steps["use"] = f"PilotLR(optimizer, total_steps=n, checkpoint={str(result)!r})"
    wrote = [f"  {name:8}{path}" for name, path in files.items() if path.exists()]
    return "\n".join(["Wrote", *wrote, "Next", *(f"  {k:8}{text}" for k, text in steps.items())])
