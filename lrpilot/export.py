"""`lrpilot export`: one run's rates as a static schedule that needs no lrpilot."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lrpilot.compare.runner import train
from lrpilot.compare.settings import Job
from lrpilot.errors import UserError, refuse
from lrpilot.fields import WHOLE, bad_values, option, take
from lrpilot.files import write_atomically
from lrpilot.flags import FlagParser
from lrpilot.scheduler import rates_of
from lrpilot.tasks.options import TaskOptions

_MODULE = '''"""A fixed learning-rate schedule: the rate of each of {count} optimizer steps."""

from torch.optim.lr_scheduler import LambdaLR


def lr_at(step):
    """The last rate holds past the end."""
    return RATES[min(step, len(RATES) - 1)]


def make_scheduler(optimizer):
    """The optimizer's own rates only set the ratios between its groups."""
    unit = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
    return LambdaLR(optimizer, lambda step: lr_at(step) / unit)


RATES = [
{rates}
]
'''


@dataclass(frozen=True, kw_only=True)
class Export:
    """The schedule"""

    state: str | None = option(
        None,
        "a file of torch.save that holds a PilotLR's state_dict, at any depth "
        "(default: do the training run that the other flags describe)",
    )
    seed: int = option(0, "the seed of that training run", WHOLE)
    out: str = option(
        "schedule.py",
        "the file to write",
        (lambda name: name.endswith((".py", ".json", ".csv")), "a .py, .json or .csv file"),
    )
    overwrite: bool = option(False, "replace that file", action="store_true")


def _find_states(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, dict) and "rule" in value and "history" in value:
        return [value]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [state for item in items for state in _find_states(item)]
    return []


def saved_rates(path: str) -> list[float]:
    try:
        states = _find_states(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        cause = (
            error.strerror if isinstance(error, OSError) else "it is not plain values and tensors"
        )
        raise UserError(f"Cannot read {path}: {cause}. Save `scheduler.state_dict()`.") from error
    if len(states) != 1:
        raise UserError(
            f"{path} holds {len(states)} PilotLR states. Save one `scheduler.state_dict()`, or "
            "give a controller as --checkpoint."
        )
    rates, total = rates_of(states[0]), states[0]["rule"]["total_steps"]
    if len(rates) < total:
        raise UserError(f"{path} was saved at step {len(rates)} of {total}. Save it at the end.")
    return rates


def as_text(rates: list[float], suffix: str) -> str:
    if suffix == ".json":
        return json.dumps({"rates": rates}) + "\n"
    if suffix == ".csv":
        return "step,lr\n" + "".join(f"{step},{rate!r}\n" for step, rate in enumerate(rates))
    lines = textwrap.fill(", ".join(map(repr, rates)) + ",", 96, break_on_hyphens=False)
    return _MODULE.format(count=len(rates), rates=textwrap.indent(lines, "    "))


def main() -> None:
    description = "Write one run's rates as a static schedule that needs no lrpilot."
    given, problems = FlagParser(description, Export, TaskOptions, Job).read()
    export, job = take(Export, given), take(Job, given)
    out = Path(export.out)
    if out.exists() and not export.overwrite:
        problems.append(f"{out} exists. Choose another --out, or add --overwrite.")
    refuse(problems + bad_values(export) + bad_values(job))
    if export.state is None:
        task = job.build()
        print(f"Training {task.name} for {task.steps} steps.", flush=True)
        rates = train(job, task, "pilot", 1e-3, export.seed)[3]
    else:
        rates = saved_rates(export.state)
    write_atomically(out, as_text(rates, out.suffix).encode())
    print(f"Wrote {len(rates)} rates, the highest {max(rates):.3g}, to {out}")
