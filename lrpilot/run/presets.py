"""The learners. A preset names its update in train.py, and gives the flags their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lrpilot.envs import PILOT


@dataclass(frozen=True)
class Preset:
    learner: str
    group_size: int = 1
    gamma: float | None = None  # None goes by the kind of action
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    max_grad_norm: float = 0.5
    entropy_coef: float = 0.003
    effort_coef: float = 0.001


ROLLOUTS = Preset("rollouts")
# Undiscounted: a short horizon rewards a greedy early drop in the rate (Wu et al. 2018).
PILOT_ROLLOUTS = replace(ROLLOUTS, gamma=1.0, entropy_coef=0.0, effort_coef=0.01)
GROUPS = replace(PILOT_ROLLOUTS, learner="groups", group_size=4)
HELD = Preset(
    "held", 2, 1.0, 1e-4, (0.3, 0.99), max_grad_norm=0.0, entropy_coef=0.0, effort_coef=0.5
)


def preset_for(flags: Mapping[str, Any]) -> Preset:
    group_size = flags.get("group_size")
    if flags.get("env", PILOT) != PILOT:
        return ROLLOUTS
    if group_size == 1 or (flags.get("num_steps") and not group_size):
        return PILOT_ROLLOUTS
    return HELD if flags.get("controls") == "all" else GROUPS
