"""The stored state of a controller: plain values and tensors, which load with `weights_only=True`.

`LAYOUT` is the format. To rename an attribute, write its new name after the stored one, as in
`level=peak_rate`, and files stay as they are. A key that a state lacks keeps its default.
"""

import copy
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from lrpilot.control.controller import Controller
from lrpilot.control.controls import ACTIONS
from lrpilot.control.formats import STATE_FORMAT, upgraded_run
from lrpilot.control.schedule import Controls, OptimizerTraits, Schedule
from lrpilot.errors import UserError

# By section: the part of the controller that it holds, and its keys.
LAYOUT = {
    "run": (
        "",
        """last_epoch=step losses history first_plan memorised=memorising.share
        job_start=phase_start not_finite not_finite_in_a_row measures""",
    ),
    "schedule": (
        "schedule",
        """kind total_steps decisions action_range first_level steps_per_epoch max_lr open_ended
        discrete quick_start probes=calibration_steps level previous_level offsets
        previous_offsets decay_share decay_boost last_action scale decision begin end waited turn
        height ramp decaying=cooling_down""",
    ),
    "band": (
        "band",
        """probing=calibrating
        steps loss deviation drop clipping slope slope_size widening highest_loss fallen
        first_loss gained negative sensitivity weight_norm largest_weight moves""",
    ),
    "alarm": ("alarm", "first mean deviation streak"),
    "validation": (
        "validation",
        "values ceiling brakes pending recent anchor positive lowest latest best gap first_gap",
    ),
    "memorising": ("memorising", "recent noise gap error held_out"),
    "predictions": ("observer", "predictions"),
    "loss": ("observer.loss", "first last mean log_mean log_best"),
    "motion": (
        "observer.motion",
        "start previous previous_move seen log_first_gradient log_gradient",
    ),
    "by_role": ("observer.by_role", "previous"),
    "weights": ("observer.weights", "gradient step_per_rate size"),
}
TRAITS = """rate adaptive momentum has_roles first_momentum gain_boost decay_unit plain_steps is_sgd
    is_pilot pretrained adapts classifies"""


def _names(keys: str) -> dict[str, str]:
    return {pair.partition("=")[0]: pair.rpartition("=")[2] for pair in keys.split()}


def _part(controller: Controller, path: str) -> Any:
    return attrgetter(path)(controller) if path else controller


def _section(part: Any, keys: str) -> dict[str, Any]:
    values = {key: attrgetter(name)(part) for key, name in _names(keys).items()}
    return {
        key: torch.tensor(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)
        for key, value in values.items()
    }


def controller_state(controller: Controller) -> dict[str, Any]:
    """Without its actor. A guard that is turned off has the section None."""
    parts = {name: (_part(controller, path), keys) for name, (path, keys) in LAYOUT.items()}
    state = {name: part and _section(part, keys) for name, (part, keys) in parts.items()}
    return state | {"traits": _section(controller.schedule.traits, TRAITS), "actions": [*ACTIONS]}


def controller_from(state: dict[str, Any], **known: Any) -> Controller:
    """`known` gives traits that an earlier format did not store."""
    given, names = known | state["traits"], _names(TRAITS)
    traits = OptimizerTraits(**{names[key]: given[key] for key in names if key in given})
    blank = Schedule(state["schedule"]["kind"], traits, 0, 0, 0.0, 0.0)
    controller = Controller(blank, back_off=state["alarm"] is not None)
    for section, (path, keys) in LAYOUT.items():
        stored = state.get(section) or {}
        for key, name in _names(keys).items():
            if key in stored:
                value = stored[key]
                value = value.cpu().numpy() if torch.is_tensor(value) else copy.deepcopy(value)
                owner, _, attribute = f"{path}.{name}".strip(".").rpartition(".")
                setattr(_part(controller, owner), attribute, value)
    for entry in controller.history:
        if isinstance(entry["action"], list):  # in the order of the table that it was saved under
            named = dict(zip(state["actions"], entry["action"], strict=True))
            entry["action"] = [named.get(name, 0.0) for name in ACTIONS]
    return controller


def packed(run: dict[str, Any], step: int) -> dict[str, Any]:
    """A scheduler's state, with the same keys at every step and for every controller.

    torch.distributed.checkpoint loads only into the keys and shapes that a fresh scheduler has. It
    takes a tuple as one value, whatever is inside.
    """
    stamp = {"format": STATE_FORMAT, "last_epoch": step}
    return stamp | {"run": (stamp | run,)}


def check_state(state: Any) -> dict[str, Any]:
    """A scheduler's state of any format, unpacked and in the present one."""
    known = isinstance(state, dict) and {"rule", "run", "controller"} & set(state)
    if not known or "format" not in state:
        raise UserError("This is not the state of a PilotLR. Save `scheduler.state_dict()`.")
    if state["format"] > STATE_FORMAT:
        raise UserError(
            f"The scheduler's state has the newer format {state['format']}. Upgrade lrpilot."
        )
    return upgraded_run(state["run"][0] if "run" in state else state)


def controls_of(state: dict[str, Any]) -> list[Controls]:
    """Those of every step that a saved PilotLR has taken."""
    return controller_from(check_state(state)["controller"]).replay()
