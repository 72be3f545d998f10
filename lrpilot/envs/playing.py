"""One whole episode without noise, by a controller or by the untuned default schedule."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from lrpilot.control.actor import Actor
from lrpilot.control.controls import EVEN, ROLES
from lrpilot.control.formulations import PILOT
from lrpilot.control.schedule import Controls
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.options import EnvOptions

_CURVE_POINTS = 100


def plain_batch(device: Any, options: EnvOptions) -> EpisodeBatch:
    """The same task, where an action of 0 gives plain warm-up and linear decay."""
    own = {field.name: getattr(options, field.name) for field in dataclasses.fields(EnvOptions)}
    plain = {
        "controls": "level",
        "stretches": 1,
        "back_off": False,
        "lr_noise": 0.0,
        "action_range": None,
    }
    return EpisodeBatch(PILOT, 1, device, own | plain | {"val_freq": options.max_steps})


def play(batch: EpisodeBatch, seed: int, actor: Actor | None = None) -> dict[str, Any]:
    """The final validation loss and objective, None if it diverged, and the controls over time.

    Without an actor the level stays at the rate that the task's optimizer is built with.
    """
    batch.reset({0: seeding.np_random(seed)[0]})
    episode = batch.episodes[0]
    if actor is None:
        episode.schedule.level = episode.schedule.first_level = episode.task.traits.rate
    action, memory = np.zeros((1, 1)), actor and actor.initial_state(1)
    while not episode.done:
        if actor and memory:
            action, memory = actor.act(episode.observation[None], memory)
        batch.step({0: action[0]})
    loss = None if episode.diverged else episode.val_loss
    return {
        "loss": loss,
        "objective": None if episode.diverged else episode.objective,
        "objective_name": episode.task.objective_name,
        "maximize": episode.task.maximize,
        "curve": _curve(episode.controller.replay()),
    }


def _curve(controls: list[Controls]) -> dict[str, Any]:
    steps = sorted(set(np.linspace(0, len(controls) - 1, _CURVE_POINTS).astype(int).tolist()))
    shown = [controls[step] for step in steps]
    by_role = any(one.factors != EVEN for one in shown)
    return {
        "steps": steps,
        "rates": [one.rate for one in shown],
        "factors": {r: [one.factors[i] for one in shown] for i, r in enumerate(ROLES) if by_role},
        "momentum": [one.momentum for one in shown if one.momentum],
    }
