"""A run's controls as JSON, as CSV, or as a Python module that needs only torch."""

import json
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lrpilot.control.controls import ROLES
from lrpilot.control.schedule import Controls

# How each kind of file begins, by which an earlier one is known.
OPENINGS = {
    ".py": rb'"""A fixed (learning-rate )?schedule',
    ".json": rb'\{"rates": \[',
    ".csv": rb"step,lr[,\n]",
}
_CODE = '''"""A fixed schedule, for the model, kind of optimizer and length that it came from.

    scheduler = make_scheduler(optimizer)  # before any state is loaded into the optimizer
    ...
    optimizer.step()
    scheduler.step()
"""

from torch.optim.lr_scheduler import LRScheduler


def lr_at(step, role=None):
    """The last rate holds past the end."""
    step = min(step, len(RATES) - 1)
    return RATES[step] * (FACTORS[role][step] if role in FACTORS else 1)


def make_scheduler(optimizer, model=None):
    """The optimizer's own rates only set the ratios between its groups.

    Where rates differ by role, groups without a "role" are split by the table WEIGHTS. `model` is
    needed for that only if the optimizer holds its weights unnamed and in an order of its own.
    """
    if FACTORS and not any("role" in group for group in optimizer.param_groups):
        roles = _roles(optimizer, model)
        optimizer.param_groups[:] = [
            _part(group, role, roles)
            for group in optimizer.param_groups
            for role in dict.fromkeys(map(roles.get, group["params"]))
        ]
    return Schedule(optimizer)


def _roles(optimizer, model):
    if not WEIGHTS:
        raise ValueError(
            "These rates differ by role, and came from a saved state, which names no weights. "
            "Export again with --task or --architecture beside --state, or give the optimizer "
            "the groups of the run that was saved."
        )
    groups = optimizer.param_groups
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if model is not None:
        names = {weight: name for name, weight in model.named_parameters()}
    elif all("param_names" in group for group in groups):
        names = {w: name for g in groups for w, name in zip(g["params"], g["param_names"])}
    elif len(groups) == 1 and [w.shape for w in weights] == [s for _, s in WEIGHTS.values()]:
        names = dict(zip(weights, WEIGHTS))
    else:
        raise ValueError(
            "These rates differ by role, and the optimizer does not say which weight is which. "
            "Call make_scheduler(optimizer, model)."
        )
    table = {_unwrapped(name): role for name, (role, _) in WEIGHTS.items()}
    names = {weight: _unwrapped(names.get(weight, "one outside the model")) for weight in weights}
    if unknown := [name for name in names.values() if name not in table]:
        raise ValueError(
            f"WEIGHTS has no role for {', '.join(unknown)}. Add each to it, or export a schedule "
            "for this model."
        )
    return {weight: table[name] for weight, name in names.items()}


def _unwrapped(name):
    """Without what DistributedDataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _part(group, role, roles):
    part = {**group, "role": role, "lr": group["lr"] * 1}  # a tensor rate must not be shared
    for key in {"params", "param_names"} & set(group):
        part[key] = [one for one, w in zip(group[key], group["params"]) if roles.get(w) == role]
    return part


class Schedule(LRScheduler):
    def get_lr(self):
        step, rates = min(self.last_epoch, len(RATES) - 1), []
        unit = max(map(float, self.base_lrs))
        for group, base in zip(self.optimizer.param_groups, self.base_lrs):
            rate = lr_at(step, group.get("role")) * (float(base) / unit if unit else 1)
            rates.append(rate if MAX_LR is None else min(rate, MAX_LR))
            if MOMENTUM and "betas" in group:
                group["betas"] = (MOMENTUM[step], *group["betas"][1:])
            elif MOMENTUM and group.get("momentum"):
                group["momentum"] = MOMENTUM[step]
        return rates


'''


@dataclass
class Recording:
    steps: Sequence[Controls]
    source: dict[str, Any]  # what ran
    max_lr: float = math.inf
    # The role and the shape of each weight that learns, in the model's order.
    weights: dict[str, tuple[str | None, tuple[int, ...]]] = field(default_factory=dict)

    @property
    def factors(self) -> dict[str, list[float]]:
        """Empty unless the controller set them."""
        table = {role: [float(s.factors[i]) for s in self.steps] for i, role in enumerate(ROLES)}
        return table if any(set(column) != {1.0} for column in table.values()) else {}


def _literal(value: Any, indent: str = "") -> str:
    """Text gets into the module through `ascii` alone, and so stays text."""
    inner = indent + "    "
    if value and isinstance(value, dict):
        lines = "".join(f"{inner}{key!a}: {_literal(one, inner)},\n" for key, one in value.items())
        return f"{{\n{lines}{indent}}}"
    if value and isinstance(value, list):
        lines = textwrap.fill(", ".join(map(ascii, value)), 92, break_on_hyphens=False)
        return f"[\n{textwrap.indent(lines, inner)}\n{indent}]"
    return ascii(value)


def as_text(run: Recording, suffix: str) -> str:
    rates, factors = [float(step.rate) for step in run.steps], run.factors
    momentum = [float(step.momentum) for step in run.steps if step.momentum is not None]
    if suffix == ".csv":
        columns = {"step": range(len(rates)), "lr": rates, **factors, "momentum": momentum}
        rows = zip(*([name, *values] for name, values in columns.items() if values), strict=True)
        return "".join(",".join(map(str, row)) + "\n" for row in rows)
    parts = {
        "source": run.source,
        "weights": run.weights if factors else {},
        "max_lr": float(run.max_lr) if math.isfinite(run.max_lr) else None,
        "rates": rates,
        "momentum": momentum,
        "factors": factors,
    }
    if suffix == ".json":
        return json.dumps({"rates": rates} | {k: part for k, part in parts.items() if part}) + "\n"
    return _CODE + "".join(f"{key.upper()} = {_literal(part)}\n" for key, part in parts.items())
