"""What a scheduler did and why, as rows that pandas reads."""

import math
from typing import Any

from lrpilot.control.controls import ROLES, Controls
from lrpilot.control.driver import EpisodeDriver
from lrpilot.watch.groups import GroupWriter, role_of

_WHERE_RECORDED = (
    *("momentum", "weight_decay", "ceiling"),
    *("total_steps", "max_lr", "until", "factors", "action"),
)


def named_rates(writer: GroupWriter, controls: Controls, most: float) -> dict[str, float]:
    """Of each role's fastest group, and of each other group, among those given at the start."""
    groups, named = writer.optimizer.param_groups[: writer.built], dict[str, float]()
    for i, (group, rate) in enumerate(zip(groups, writer.rates(controls, most), strict=False)):
        name = role_of(group) or f"group_{i}"
        named[name] = max(rate, named.get(name, 0.0))
    return named


def rows(
    driver: EpisodeDriver, writer: GroupWriter, validated: list[list[float]]
) -> list[dict[str, Any]]:
    """One for each event. `lr_input` and the like are the rates of the step that follows it."""
    result, most, waiting = [], driver.first_plan[2], validated[::-1]
    for entry in driver.history:
        validation = None
        while waiting and waiting[-1][0] <= entry["step"]:
            value = waiting.pop()[1]
            validation = value if math.isfinite(value) else validation
        most, factors = entry.get("max_lr", most), entry.get("factors", {})
        controls = Controls(entry["lr"], tuple(factors.get(role, 1.0) for role in ROLES))
        guards = entry.get("guards", ["blow-up"] if entry["reason"] == "back-off" else [])
        result.append(
            {key: entry[key] for key in ("step", "reason", "loss")}
            | {"val_loss": validation, "guards": ", ".join(guards)}
            | {key: entry[key] for key in ("level", "lr")}
            | {f"lr_{name}": rate for name, rate in named_rates(writer, controls, most).items()}
            | {key: entry[key] for key in _WHERE_RECORDED if key in entry}
        )
    return result
