"""Makes the rule of a run, from a controller's settings and what its optimizer shows."""

import functools
import math
from typing import Any

from torch.optim import Optimizer

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.formulations import make_rule
from lrpilot.control.rules import Rule
from lrpilot.control.timetable import OPEN_STEPS
from lrpilot.watch.groups import own_momentum, role_of
from lrpilot.watch.nesting import innermost
from lrpilot.watch.sizes import decay_unit, gain_boost
from lrpilot.watch.traits import Traits, first_momentum


def rule_maker(
    settings: dict[str, Any], optimizer: Optimizer, traits: Traits, momentum: bool, decay: bool
) -> functools.partial[Rule]:
    """`momentum` and `decay` say whether those are steered."""
    return functools.partial(
        make_rule,
        settings["env"],
        decisions=settings["max_steps"],
        action_range=settings["action_range"],
        first=settings["initial_lr"],
        adaptive=traits.adaptive,
        controls=settings["controls"],
        momentum=own_momentum(optimizer, traits) if momentum else None,
        has_roles=any(map(role_of, optimizer.param_groups)),
        first_momentum=first_momentum(innermost(optimizer), traits),
        plain_decay=not hasattr(innermost(optimizer), "decay_unit"),
        plain_steps=traits.plain_steps,
        decay_unit=decay_unit(optimizer) if decay else None,
        gain_boost=gain_boost(optimizer),
    )


def planned(
    maker: functools.partial[Rule], steps: int | None, per_epoch: float | None, max_lr: float | None
) -> Rule:
    rule = maker(steps or OPEN_STEPS, steps_per_epoch=per_epoch and float(per_epoch))
    rule.max_lr = math.inf if max_lr is None else float(max_lr)
    rule.timetable.open_ended = steps is None
    return rule


def measure_again(rule: Rule, optimizer: Optimizer) -> bool:
    """Whether the first weights have changed since the set-up: by a file, or by DDP's rank 0."""
    stepping = any(group["lr"] for group in innermost(optimizer).param_groups)
    if not (stepping and isinstance(rule, AllControlsRule)):
        return False  # torch.distributed.checkpoint takes a step at a rate of 0
    before = rule.decay_unit, rule.gain_boost
    rule.decay_unit = rule.decay_unit and (decay_unit(optimizer) or 0.0)
    rule.gain_boost = gain_boost(optimizer)
    return (rule.decay_unit, rule.gain_boost) != before
