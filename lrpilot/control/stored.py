"""The state of a driver or a `PilotLR` as plain values, which load with `weights_only=True`.

The keys below are the file format. When an attribute is renamed, its key stays: write the entry
as "key:attribute".
"""

import copy
from typing import Any

import numpy as np
import torch

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.blow_up import BlowUpAlarm
from lrpilot.control.circumstances import ValidationFeatures, WeightFeatures
from lrpilot.control.controls import Controls
from lrpilot.control.driver import EpisodeDriver, replay
from lrpilot.control.features import LossFeatures, MotionFeatures, RoleFeatures
from lrpilot.control.overfitting import OverfitBrake
from lrpilot.control.rules import DirectRule, LevelRule, Rule
from lrpilot.control.timetable import Timetable
from lrpilot.errors import UserError

STATE_FORMAT = 3
_RULE = "total_steps decisions action_range first_level level max_lr decision begin end timetable"
_LEVEL_RULE = f"{_RULE} adaptive previous_level last_action loss motion"
KEYS: dict[type, str] = {
    EpisodeDriver: "last_epoch:step losses history alarm brake validations first_plan",
    Timetable: "open_ended flat waited turn height ramp decaying",
    BlowUpAlarm: "first mean deviation streak patient usual",
    OverfitBrake: "ceiling pending recent anchor",
    DirectRule: f"{_RULE} discrete predictions",
    LevelRule: _LEVEL_RULE,
    AllControlsRule: f"{_LEVEL_RULE} own_momentum has_roles "
    "offsets previous_offsets by_role weights validation",
    LossFeatures: "first last mean log_mean log_best",
    MotionFeatures: "start previous previous_move seen log_first_gradient log_gradient",
    RoleFeatures: "previous",
    WeightFeatures: "gradient step_per_rate size",
    ValidationFeatures: "latest best first_gap gap",
}
_KINDS: dict[str, type[Rule]] = {"level": LevelRule, "all": AllControlsRule, "direct": DirectRule}
_KINDS_BEFORE_FORMAT_3 = {"LevelRule": "level", "DirectRule": "direct"}


def _entries(value: Any) -> list[tuple[str, str]]:
    return [(entry.split(":")[0], entry.split(":")[-1]) for entry in KEYS[type(value)].split()]


def _export(value: Any) -> Any:
    if type(value) in KEYS:
        return {key: _export(getattr(value, name)) for key, name in _entries(value)}
    return torch.tensor(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _restore(target: Any, state: Any) -> Any:
    if type(target) not in KEYS or state is None:
        return state.cpu().numpy() if torch.is_tensor(state) else copy.deepcopy(state)
    for key, name in _entries(target):
        if key in state:  # else it is from an older format, and the default holds
            setattr(target, name, _restore(getattr(target, name), state[key]))
    return target


def rule_state(rule: Rule) -> dict[str, Any]:
    return {"kind": next(key for key in _KINDS if _KINDS[key] is type(rule)), **_export(rule)}


def rule_from_state(state: dict[str, Any]) -> Rule:
    kind = _KINDS[_KINDS_BEFORE_FORMAT_3.get(state["kind"], state["kind"])]
    return _restore(kind(0, 0, 0.0, 0.0, 0.0), state)


def driver_state(driver: EpisodeDriver) -> dict[str, Any]:
    return {"rule": rule_state(driver.rule), **_export(driver)}


def driver_from_state(state: dict[str, Any]) -> EpisodeDriver:
    driver = EpisodeDriver(rule_from_state(state["rule"]), back_off=True)
    return _restore(driver, {"brake": None} | state)  # a run that began without one keeps to that


def packed(run: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state, with the same keys at every step and for every controller.

    torch.distributed.checkpoint loads only into the keys and shapes that a fresh scheduler has. It
    takes a tuple as one value, whatever is inside.
    """
    stamp = {"format": STATE_FORMAT}
    return stamp | {"last_epoch": run["last_epoch"], "run": (stamp | run,)}


def check_state(state: Any) -> dict[str, Any]:
    """A scheduler's state of any format, unpacked."""
    if not isinstance(state, dict) or "format" not in state or not {"rule", "run"} & set(state):
        raise UserError("This is not the state of a PilotLR. Save `scheduler.state_dict()`.")
    if state["format"] > STATE_FORMAT:
        raise UserError(
            f"The scheduler's state has the newer format {state['format']}. Upgrade lrpilot."
        )
    return state["run"][0] if "run" in state else state


def controls_of(state: dict[str, Any]) -> list[Controls]:
    """Those of every step that a saved PilotLR has taken."""
    return replay(driver_from_state(check_state(state)))


def rates_of(state: dict[str, Any]) -> list[float]:
    """The rate of every such step, for the fastest group and before any role's factor."""
    return [controls.rate for controls in controls_of(state)]
