"""Wrappers for Gymnasium environments, ours or any other."""

import importlib
from typing import TYPE_CHECKING, Any

from lrpilot.wrappers.action_sequence import ActionSequence
from lrpilot.wrappers.limits import EpisodeLimit, ObservationLimit
from lrpilot.wrappers.multi_task import MultiTaskEnvironment
from lrpilot.wrappers.spawn import spawn_cpu_envs

if TYPE_CHECKING:
    from lrpilot.wrappers.batched_reward import BatchedReward
    from lrpilot.wrappers.dataset import EnvDataset

__all__ = [
    "ActionSequence",
    "BatchedReward",
    "EnvDataset",
    "EpisodeLimit",
    "MultiTaskEnvironment",
    "ObservationLimit",
    "spawn_cpu_envs",
]

# Imported on first use, so that a subprocess which only steps an environment need not load torch.
_NEED_TORCH = {"BatchedReward": "batched_reward", "EnvDataset": "dataset"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
