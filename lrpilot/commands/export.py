"""`lrpilot export`: one run's rates as a static schedule that needs no lrpilot."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lrpilot import __version__
from lrpilot.commands.compare.entrants import controller_record, is_for_pilot
from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.methods import pilot_lr
from lrpilot.commands.compare.settings import Job
from lrpilot.commands.schedule_text import OPENINGS, Recording, as_text
from lrpilot.control.stored import check_state, controls_of
from lrpilot.errors import UserError, refuse
from lrpilot.fields import WHOLE, bad_values, option, take
from lrpilot.files import refuse_foreign, write_atomically
from lrpilot.flags import FlagParser
from lrpilot.run.records import scrubbed
from lrpilot.tasks.blame import blamed_on
from lrpilot.tasks.options import TaskOptions, overruled

_NOT_PILOT = (
    "A run of Pilot cannot be exported: its rates fit only its own step and weight decay. "
    "Export a run of PilotLR, on an optimizer such as AdamW."
)


@dataclass(frozen=True, kw_only=True)
class Export:
    """The schedule"""

    state: str | None = option(
        None,
        "a file of torch.save that holds a PilotLR's state_dict, at any depth "
        "(default: do the training run that the other flags describe)",
    )
    checkpoint: str | None = option(None, "that run's controller (default: the shipped one)")
    seed: int = option(0, "the seed of that training run", WHOLE)
    out: str = option(
        "schedule.py",
        "the file to write",
        (lambda name: Path(name).suffix in OPENINGS, "a .py, .json or .csv file"),
    )
    overwrite: bool = option(
        False, "replace that file, if it is an exported schedule", action="store_true"
    )


def _find_states(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, dict) and {"pilot", "params"} <= value.keys():
        raise UserError(_NOT_PILOT)
    if isinstance(value, dict) and "format" in value and {"rule", "controller"} & value.keys():
        return [value]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [state for item in items for state in _find_states(item)]
    return []


def _read_state(path: str) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = (
            error.strerror if isinstance(error, OSError) else "it is not plain values and tensors"
        )
        raise UserError(f"Cannot read {path}: {cause}. Save `scheduler.state_dict()`.") from error
    if len(states := _find_states(saved)) != 1:
        raise UserError(
            f"{path} holds {len(states)} PilotLR states. Save one `scheduler.state_dict()`, or "
            "give a controller as --checkpoint."
        )
    state = check_state(states[0])
    if state["controller"]["traits"].get("is_pilot"):  # as a library saves beside the optimizer
        raise UserError(_NOT_PILOT)
    taken, total = state["last_epoch"], state["controller"]["schedule"]["total_steps"]
    if taken < total:
        raise UserError(f"{path} was saved at step {taken} of {total}. Save it at the end.")
    return state


def _recording(state: dict[str, Any], /, **source: Any) -> Recording:
    max_lr = check_state(state)["controller"]["schedule"].get("max_lr", math.inf)
    return Recording(controls_of(state), source | {"version": __version__}, max_lr)


def _weights(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    roles = {p: group.get("role") for group in optimizer.param_groups for p in group["params"]}
    return {
        name: (roles.get(weight), tuple(weight.shape))
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def _from_run(job: Job, export: Export) -> Recording:
    controller, task = controller_record(export.checkpoint), job.build()
    if task.traits.is_pilot or (export.checkpoint and is_for_pilot(export.checkpoint)):
        raise UserError(_NOT_PILOT)
    print(*task.notes, f"Training {task.title}.", sep="\n", flush=True)
    with blamed_on(task.name):
        make_method = functools.partial(pilot_lr, task, checkpoint=export.checkpoint)
        model, method, losses, _ = train(task, export.seed, make_method, task.validations)
    if not math.isfinite(losses[-1]):
        raise UserError("The run diverged, so its rates are not worth keeping. Try another --seed.")
    recording = _recording(
        method.scheduler.state_dict(),
        task=scrubbed(task.title),
        optimizer=type(method.optimizer).__name__,
        seed=export.seed,
        controller=controller,
    )
    recording.weights = _weights(model, method.optimizer)
    return recording


def _from_state(path: str, job: Job | None) -> Recording:
    """A state names no weights. `job` has the model that it was saved from."""
    recording = _recording(_read_state(path), state=Path(path).name)
    if job is not None:
        model = (task := job.build()).new_model(0)
        recording.weights = _weights(model, task.optimizer_for(model))
    elif recording.factors:
        print(
            "Note: these rates differ by role, so they need the groups of the saved run. For any "
            "optimizer of that model, give its --task or --architecture too."
        )
    return recording


def main() -> None:
    description = "Write one run's rates as a static schedule that needs no lrpilot."
    given, problems = FlagParser(description, Export, TaskOptions, Job).read()
    export, job = take(Export, given), take(Job, given)
    refuse(problems + bad_values(export) + bad_values(job))
    out = Path(export.out)

    def check_out() -> None:
        refuse_foreign(out, OPENINGS[out.suffix], "an exported schedule")
        if out.exists() and not export.overwrite:
            raise UserError(f"{out} exists. Choose another --out, or add --overwrite.")

    check_out()
    for note in overruled(given):
        print(note)
    if export.state is None:
        run = _from_run(job, export)
    else:
        run = _from_state(export.state, job if {"task", "architecture"} & set(given) else None)
    check_out()  # a run can be long
    write_atomically(out, as_text(run, out.suffix).encode())
    highest = max(step.rate for step in run.steps)
    print(f"Wrote {len(run.steps)} rates, the highest {highest:.3g}, to {out}")
