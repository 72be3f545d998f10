"""What a controller did and why: as rows that pandas reads, and in words."""

import collections
import math
from collections.abc import Callable
from typing import Any

from lrpilot.control.controller import Controller
from lrpilot.control.controls import ROLES
from lrpilot.control.schedule import Controls
from lrpilot.optim.step import is_fixed
from lrpilot.watch.probe import role_of
from lrpilot.watch.traits import Group, momentum_of

# From the controls and `max_lr`: the rate of each role's fastest group, and of each other group.
NamedRates = Callable[[Controls, float], dict[str, float]]

_WHERE_RECORDED = (
    *("momentum", "weight_decay", "decay_boost", "ceiling"),
    *("total_steps", "max_lr", "until", "factors", "action"),
)


def fastest(groups: list[Group], rates: list[float]) -> dict[str, float]:
    named: dict[str, float] = {}
    for i, (group, rate) in enumerate(zip(groups, rates, strict=False)):
        name = role_of(group) or f"group_{i}"
        named[name] = max(rate, named.get(name, 0.0))
    return named


def _guards(entry: dict[str, Any]) -> list[str]:
    return entry.get("guards", ["blow-up"] if entry["reason"] == "back-off" else [])


def rows(
    controller: Controller, named_rates: NamedRates, validated: list[list[float]]
) -> list[dict[str, Any]]:
    """One for each event. `lr_input` and the like are the rates of the step that follows it."""
    result, most, waiting = [], controller.first_plan[2], validated[::-1]
    for entry in controller.history:
        validation = None
        while waiting and waiting[-1][0] <= entry["step"]:
            value = waiting.pop()[1]
            validation = value if math.isfinite(value) else validation
        most, factors = entry.get("max_lr", most), entry.get("factors", {})
        controls = Controls(entry["lr"], tuple(factors.get(role, 1.0) for role in ROLES))
        result.append(
            {key: entry[key] for key in ("step", "reason", "loss")}
            | {"val_loss": validation, "guards": ", ".join(_guards(entry))}
            | {key: entry[key] for key in ("level", "lr")}
            | {f"lr_{name}": rate for name, rate in named_rates(controls, most).items()}
            | {key: entry[key] for key in _WHERE_RECORDED if key in entry}
        )
    return result


def length_of(controller: Controller) -> str:
    schedule = controller.schedule
    return "until decay()" if schedule.open_ended else f"for {schedule.total_steps:,} steps"


def status(
    controller: Controller, named_rates: NamedRates, groups: list[Group], source: str
) -> list[str]:
    """`source` says where the actor came from."""

    def counted(names: Any) -> str:
        return ", ".join(f"{name} x{n}" for name, n in collections.Counter(names).items()) or "none"

    schedule, controls, history = controller.schedule, controller.controls(), controller.history
    rates = named_rates(controls, schedule.max_lr).items()
    length = "an open-ended run" if schedule.open_ended else f"{schedule.total_steps:,}"
    steered = controls.momentum is not None and not is_fixed(groups[0], "momentum")
    decays = dict.fromkeys(
        f"{g['weight_decay']:g} as given"
        if is_fixed(g, "weight_decay")
        else f"{controls.weight_decay:.3g}"
        for g in (groups if controls.weight_decay is not None else ())
    )
    return [
        f"step {controller.step:,} of {length}",
        f"controller: {source}",
        f"level: {schedule.level:.3g}"
        + f", max_lr {schedule.max_lr:g}" * (schedule.max_lr < math.inf),
        "rates: " + ", ".join(f"{name.replace('_', ' ')} {rate:.3g}" for name, rate in rates),
        f"momentum: {momentum_of(groups[0]):.3g}, {'steered' if steered else 'left alone'}",
        *[f"weight decay: {', '.join(decays)}"] * bool(decays),
        f"guards: {counted(name for entry in history for name in _guards(entry))}",
        f"history: {counted(entry['reason'] for entry in history)}",
    ]
