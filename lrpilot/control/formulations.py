"""What differs between the environment ids, and the one function that makes a run's schedule."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lrpilot.control.schedule import (
    DIRECT_BOUNDS,
    OPEN_STEPS,
    START_LEVEL,
    OptimizerTraits,
    Schedule,
)

PILOT = "LRPilot-v0"
DISCRETE = "AdaptiveLearningRate-v0"
CONTINUOUS = "AdaptiveLearningRateContinuous-v0"
ENV_IDS = (PILOT, DISCRETE, CONTINUOUS)


class Formulation(NamedTuple):
    kind: str  # of its `Schedule`
    action: str  # "exponent" of the range, "factor" within it, or "choice" of up, down and keep
    action_range: float
    first_level: float


FORMULATIONS = {
    (PILOT, "level"): Formulation("level", "exponent", math.e**2, START_LEVEL),
    (PILOT, "all"): Formulation("all", "exponent", math.e**2, START_LEVEL),
    (DISCRETE, "level"): Formulation("direct", "choice", 1.05, 1e-3),
    (CONTINUOUS, "level"): Formulation("direct", "factor", 1.05, 1e-3),
}


def default_range(env_id: str) -> float:
    return FORMULATIONS[env_id, "level"].action_range


def make_schedule(
    settings: Mapping[str, Any],
    traits: OptimizerTraits,
    total_steps: int | None,
    steps_per_epoch: float | None = None,
    max_lr: float | None = None,
    usual_level: float | None = None,
) -> Schedule:
    """`settings` are a checkpoint's, or an environment's keywords with its id as "env".

    A first level that they give is the user's choice. Otherwise the run starts from `usual_level`,
    which SGD takes in the loss's unit.
    """
    form, chosen = FORMULATIONS[settings["env"], settings["controls"]], settings["initial_lr"]
    first = float(chosen or usual_level or form.first_level)
    if form.kind == "direct":
        first = min(max(first, DIRECT_BOUNDS[0]), DIRECT_BOUNDS[1])
    calibration_steps = (
        0 if chosen or form.kind != "all" else traits.plain_steps if traits.adaptive else 1
    )
    return Schedule(
        form.kind,
        as_steered(traits, form.kind),
        total_steps or OPEN_STEPS,
        decisions=settings["max_steps"],
        action_range=float(settings["action_range"] or form.action_range),
        first_level=first,
        steps_per_epoch=steps_per_epoch and float(steps_per_epoch),
        max_lr=float(max_lr or math.inf),
        open_ended=total_steps is None,
        discrete=form.action == "choice",
        quick_start=form.kind != "direct",
        calibration_steps=calibration_steps,
    ).restarted()


def as_steered(traits: OptimizerTraits, kind: str) -> OptimizerTraits:
    """A controller of the level alone leaves all else neutral."""
    if kind == "all":
        return traits
    return traits._replace(momentum=None, has_roles=False, gain_boost=1.0, decay_unit=None)
