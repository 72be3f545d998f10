"""The state of a driver or a `PilotLR` as plain values, which load with `weights_only=True`.

The attributes of the driver and of its parts are the file format: renaming one needs a step in
`formats.py`. One that a state lacks keeps its default.
"""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.controls import ACTIONS, Controls
from lrpilot.control.direct import DirectRule
from lrpilot.control.driver import EpisodeDriver, replay
from lrpilot.control.formats import STATE_FORMAT, upgraded_run
from lrpilot.control.level import LevelRule
from lrpilot.control.rules import Rule
from lrpilot.errors import UserError

_KINDS: dict[str, type[Rule]] = {"level": LevelRule, "all": AllControlsRule, "direct": DirectRule}


def _has_parts(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or isinstance(value, EpisodeDriver)


def _export(value: Any) -> Any:
    if _has_parts(value):
        return {name: _export(part) for name, part in vars(value).items()}
    return torch.tensor(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _restore(target: Any, state: Any) -> Any:
    if not _has_parts(target) or state is None:
        return state.cpu().numpy() if torch.is_tensor(state) else copy.deepcopy(state)
    for name in vars(target).keys() & state.keys():
        setattr(target, name, _restore(getattr(target, name), state[name]))
    return target


def driver_state(driver: EpisodeDriver) -> dict[str, Any]:
    state = _export(driver)
    state["rule"]["kind"] = next(key for key in _KINDS if _KINDS[key] is type(driver.rule))
    state["last_epoch"] = state.pop("step")  # PyTorch's name for it
    return state | {"action_names": list(ACTIONS)}


def driver_from_state(state: dict[str, Any]) -> EpisodeDriver:
    blank = EpisodeDriver(_KINDS[state["rule"]["kind"]](0, 0, 0.0, 0.0, 0.0), back_off=True)
    driver = _restore(blank, state | {"step": state["last_epoch"]})
    driver.brake = driver.alarm and driver.brake
    for entry in driver.history:
        if isinstance(entry["action"], list):  # in the order of the table that it was saved under
            named = dict(zip(state["action_names"], entry["action"], strict=True))
            entry["action"] = [named.get(name, 0.0) for name in ACTIONS]
    return driver


def packed(run: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state, with the same keys at every step and for every controller.

    torch.distributed.checkpoint loads only into the keys and shapes that a fresh scheduler has. It
    takes a tuple as one value, whatever is inside.
    """
    stamp = {"format": STATE_FORMAT}
    return stamp | {"last_epoch": run["last_epoch"], "run": (stamp | run,)}


def check_state(state: Any) -> dict[str, Any]:
    """A scheduler's state of any format, unpacked and in the present one."""
    if not isinstance(state, dict) or "format" not in state or not {"rule", "run"} & set(state):
        raise UserError("This is not the state of a PilotLR. Save `scheduler.state_dict()`.")
    if state["format"] > STATE_FORMAT:
        raise UserError(
            f"The scheduler's state has the newer format {state['format']}. Upgrade lrpilot."
        )
    return upgraded_run(state["run"][0] if "run" in state else state)


def controls_of(state: dict[str, Any]) -> list[Controls]:
    """Those of every step that a saved PilotLR has taken."""
    return replay(driver_from_state(check_state(state)))


def rates_of(state: dict[str, Any]) -> list[float]:
    """The rate of every such step, for the fastest group and before any role's factor."""
    return [controls.rate for controls in controls_of(state)]
