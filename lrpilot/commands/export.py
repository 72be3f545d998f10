"""`lrpilot export`: one run's rates as a static schedule that needs no lrpilot."""

import functools
import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.methods import pilot_lr
from lrpilot.commands.compare.settings import Job
from lrpilot.control.controls import EVEN, ROLES, Controls
from lrpilot.errors import UserError, refuse
from lrpilot.fields import WHOLE, bad_values, option, take
from lrpilot.files import write_atomically
from lrpilot.flags import FlagParser
from lrpilot.scheduler import controls_of
from lrpilot.tasks.options import TaskOptions, overruled

_MODULE = '''"""A fixed schedule of {count} optimizer steps, for groups that have a "role"."""

from torch.optim.lr_scheduler import LRScheduler


def lr_at(step, role=None):
    """The last rate holds past the end."""
    step = min(step, len(RATES) - 1)
    return RATES[step] * (FACTORS[role][step] if role in FACTORS else 1)


class Schedule(LRScheduler):
    def get_lr(self):
        step, rates = min(self.last_epoch, len(RATES) - 1), []
        for group, base in zip(self.optimizer.param_groups, self.base_lrs):
            rates.append(lr_at(step, group.get("role")) * base / max(self.base_lrs))
            if MOMENTUM and "betas" in group:
                group["betas"] = (MOMENTUM[step], *group["betas"][1:])
            elif MOMENTUM:
                group["momentum"] = MOMENTUM[step]
        return rates


def make_scheduler(optimizer):
    """The optimizer's own rates only set the ratios between its groups."""
    return Schedule(optimizer)


RATES = [
{rates}
]
MOMENTUM = [
{momentum}
]
FACTORS = {{
{factors}
}}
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


def saved_controls(path: str) -> list[Controls]:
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
    taken, total = controls_of(states[0]), states[0]["rule"]["total_steps"]
    if len(taken) < total:
        raise UserError(f"{path} was saved at step {len(taken)} of {total}. Save it at the end.")
    return taken


def _listed(values: Sequence[float]) -> str:
    lines = textwrap.fill("".join(f"{value!r}, " for value in values), 96, break_on_hyphens=False)
    return textwrap.indent(lines, "    ")


def as_text(steps: Sequence[Controls], suffix: str) -> str:
    """Factors by role and the momentum are written only if the controller set them."""
    levels, momentum = [s.rate for s in steps], [s.momentum for s in steps if s.momentum]
    by_role = any(step.factors != EVEN for step in steps)
    factors = {role: [s.factors[i] for s in steps] for i, role in enumerate(ROLES) if by_role}
    if suffix == ".json":
        parts = {"rates": levels, "factors": factors, "momentum": momentum}
        return json.dumps({key: part for key, part in parts.items() if part}) + "\n"
    if suffix == ".csv":
        columns = {"step": range(len(steps)), "lr": levels, **factors, "momentum": momentum}
        rows = zip(*([name, *values] for name, values in columns.items() if values), strict=True)
        return "".join(",".join(map(str, row)) + "\n" for row in rows)
    return _MODULE.format(
        count=len(steps),
        rates=_listed(levels),
        momentum=_listed(momentum),
        factors="\n".join(
            f'"{role}": [\n{_listed(values)}\n],' for role, values in factors.items()
        ),
    )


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
        print(*overruled(given), *task.notes, f"Training {task.title}.", sep="\n", flush=True)
        method = functools.partial(pilot_lr, task, checkpoint=job.checkpoint)
        scheduler = train(task, export.seed, method).method.scheduler
        steps = controls_of(scheduler.state_dict())
    else:
        steps = saved_controls(export.state)
    write_atomically(out, as_text(steps, out.suffix).encode())
    print(f"Wrote {len(steps)} rates, the highest {max(step.rate for step in steps):.3g}, to {out}")
