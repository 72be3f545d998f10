"""Reads an optimizer's groups, and writes `Controls` into them."""

import math

import torch
from torch.optim import Optimizer

from lrpilot.control.controls import ROLES, Controls
from lrpilot.watch.traits import Group, Traits, momentum_of, set_momentum, traits_of


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether the size of its step is independent of the gradient's."""
    return traits_of(optimizer).adaptive


def role_of(group: Group) -> str | None:
    return group["role"] if group.get("role") in ROLES else None


def own_rate(group: Group) -> float:
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def own_momentum(optimizer: Optimizer, traits: Traits | None = None) -> float | None:
    """The momentum to steer from. None without roles, or without one that all groups share."""
    groups = optimizer.param_groups
    values = {group.get("initial_momentum", momentum_of(group)) for group in groups}
    if len(values) != 1 or not 0 < min(values) < 1 or not any(map(role_of, groups)):
        return None
    # The rule takes momentum to be summed as in SGD, or averaged as in Adam. With a train mode,
    # as in Schedule-Free, it is neither: it defines the weights that are evaluated.
    traits = traits or traits_of(optimizer)
    known = traits.sums_momentum != traits.adaptive and "train_mode" not in groups[0]
    return values.pop() if known else None


class GroupWriter:
    """The rates that the optimizer was built with only set the ratios between its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.base_lrs = optimizer, list[float]()
        self.unit = max(map(own_rate, optimizer.param_groups))

    def rates(self, controls: Controls, most: float = math.inf) -> list[float]:
        """A group that was added later is measured against the rates the optimizer began with."""
        groups = self.optimizer.param_groups
        self.base_lrs += map(own_rate, groups[len(self.base_lrs) :])
        ratios = [base / self.unit if self.unit else 1.0 for base in self.base_lrs]
        roles = [role_of(group) for group in groups] + [None] * (len(ratios) - len(groups))
        pairs = zip(roles, ratios, strict=True)
        return [min(controls.rate_of(role) * ratio, most) for role, ratio in pairs]

    def write(self, controls: Controls, most: float = math.inf) -> list[float]:
        rates = self.rates(controls, most)
        for group, base, rate in zip(
            self.optimizer.param_groups, self.base_lrs, rates, strict=False
        ):
            group.setdefault("initial_lr", base)
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        self.write_momentum(controls.momentum)
        return rates

    def write_momentum(self, momentum: float | None) -> None:
        for group in self.optimizer.param_groups:
            if momentum is None and "initial_momentum" not in group:
                continue
            own = group.setdefault("initial_momentum", momentum_of(group))
            set_momentum(group, own if momentum is None else momentum)
