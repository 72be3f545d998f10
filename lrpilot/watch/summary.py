"""What a scheduler takes over, and where it stands, in words."""

import collections
import math

from torch.optim import Optimizer

from lrpilot.control.driver import EpisodeDriver
from lrpilot.optim.moments import is_fixed
from lrpilot.watch.groups import GroupWriter, role_of
from lrpilot.watch.nesting import algorithm_of
from lrpilot.watch.traits import momentum_of


def name_of(optimizer: Optimizer) -> str:
    return type(algorithm_of(optimizer)).__name__


def takeover(driver: EpisodeDriver, writer: GroupWriter) -> str:
    rule, groups = driver.rule, writer.optimizer.param_groups
    length = "until decay()" if rule.timetable.open_ended else f"for {rule.total_steps:,} steps"
    by_role = getattr(rule, "has_roles", False)
    rates = "a rate for each role" if by_role else "the rate"
    if len(set(writer.base_lrs)) > 1:
        own = "The groups' own rates only set their ratios."
    else:
        own = f"The given lr={writer.unit:g} is not used."
    if (momentum := getattr(rule, "own_momentum", None)) is None:
        rest = "It leaves the momentum alone."
    else:
        setting = "betas[0]" if "betas" in groups[0] else "momentum"
        rest = f"It also steers the momentum, from {setting}={momentum:g}; momentum=False keeps it."
    if driver.controls().weight_decay is not None:
        rest += " It sets the weight decay too."
    return (
        f"PilotLR takes over {name_of(writer.optimizer)} {length}: {rates}, the warm-up and the "
        f"decay. {own} {rest}"
    )


def status(driver: EpisodeDriver, writer: GroupWriter, controller: str) -> str:
    rule, groups = driver.rule, writer.optimizer.param_groups
    rates: dict[str, float] = {}
    for i, (group, rate) in enumerate(writer.written):
        name = role_of(group) or f"group {i}"
        rates[name] = max(rate, rates.get(name, 0.0))
    by_group = ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items())
    events = collections.Counter(entry["reason"] for entry in driver.history)
    fired = collections.Counter(name for row in driver.history for name in row.get("guards", ()))
    length = "an open-ended run" if rule.timetable.open_ended else f"{rule.total_steps:,}"
    steered = "left alone" if driver.controls().momentum is None else "steered"
    decay = driver.controls().weight_decay
    own = dict.fromkeys(g["weight_decay"] for g in groups if is_fixed(g, "weight_decay"))
    steers = any(not is_fixed(group, "weight_decay") for group in groups)
    decays = [f"{decay or 0:.3g}"] * steers + [f"{value:g} as given" for value in own]
    lines = [
        f"step {driver.step:,} of {length}",
        f"controller: {controller}",
        f"level: {rule.level:.3g}" + (f", max_lr {rule.max_lr:g}" * math.isfinite(rule.max_lr)),
        f"rates: {by_group}",
        f"momentum: {momentum_of(groups[0]):.3g}, {steered}",
        *([] if decay is None else [f"weight decay: {', '.join(decays)}"]),
        "guards: " + (", ".join(f"{name} x{count}" for name, count in fired.items()) or "none"),
        "history: " + ", ".join(f"{reason} x{count}" for reason, count in events.items()),
    ]
    return "\n  ".join(lines) + "\n"
