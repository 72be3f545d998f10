"""Everything that differs between the environment ids, as one table."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.controls import ACTIONS
from lrpilot.control.direct import DirectRule
from lrpilot.control.level import START_LEVEL, LevelRule
from lrpilot.control.rules import Rule
from lrpilot.control.timetable import Timetable

PILOT = "LRPilot-v0"
DISCRETE = "AdaptiveLearningRate-v0"
CONTINUOUS = "AdaptiveLearningRateContinuous-v0"
ENV_IDS = (PILOT, DISCRETE, CONTINUOUS)


@dataclass(frozen=True)
class Formulation:
    rule: type[Rule]
    action_range: float
    first_level: float
    action: str  # "exponent" of the range, "factor" within it, or "choice" of up, down and keep
    actions: int = 1
    backs_off: bool = False  # in the environment, unless the option says otherwise
    trainer_defaults: dict[str, Any] = field(default_factory=dict)  # where they are not the usual


# Whole episodes, undiscounted: a short horizon rewards a greedy early drop (Wu et al. 2018).
_WHOLE_EPISODES = {"gamma": 1.0, "entropy_coef": 0.0, "effort_coef": 0.01, "group_size": 4}
_LEVEL = Formulation(LevelRule, math.e**2, START_LEVEL, "exponent", 1, False, _WHOLE_EPISODES)
FORMULATIONS = {
    (PILOT, "level"): _LEVEL,
    (PILOT, "all"): dataclasses.replace(
        _LEVEL, rule=AllControlsRule, actions=len(ACTIONS), backs_off=True
    ),
    (DISCRETE, "level"): Formulation(DirectRule, 1.05, 1e-3, "choice"),
    (CONTINUOUS, "level"): Formulation(DirectRule, 1.05, 1e-3, "factor"),
}


def default_range(env_id: str) -> float:
    return FORMULATIONS[env_id, "level"].action_range


def make_rule(
    env_id: str,
    total_steps: int,
    decisions: int,
    action_range: float | None,
    first: float | None,
    adaptive: bool,
    controls: str = "level",
    momentum: float | None = None,
    has_roles: bool = True,
    usual_first: float | None = None,
    plain_steps: int = 0,
    **more: float | None,
) -> Rule:
    """`momentum` is the optimizer's own, to steer from.

    `first` is the first level or rate, as the user chose it. Without it the run starts from
    `usual_first`, which SGD may take in the loss's unit. An adaptive optimizer may start with
    `plain_steps` of SGD. `more` are fields of the rule of all controls, which others go without.
    """
    kind = FORMULATIONS[env_id, controls]
    facts = {"adaptive": adaptive, "own_momentum": momentum, "has_roles": has_roles, **more}
    facts["discrete"] = kind.action == "choice"
    facts["probes"] = 0 if first else plain_steps if adaptive else 1
    wanted: Any = {f.name: facts[f.name] for f in dataclasses.fields(kind.rule) if f.name in facts}
    first = float(first or usual_first or kind.first_level)
    action_range = float(action_range or kind.action_range)
    timetable = Timetable(prompt=env_id == PILOT)
    return kind.rule(
        total_steps, decisions, action_range, first, first, timetable=timetable, **wanted
    )
