"""An optimizer and a scheduler whose settings are learned by reinforcement learning.

Importing the package registers its Gymnasium environments.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lrpilot.envs import register

if TYPE_CHECKING:
    from lrpilot.fitting import fit
    from lrpilot.pilot import Pilot
    from lrpilot.scheduler import PilotLR
    from lrpilot.tasks.own import Task
    from lrpilot.watch.roles import param_groups

__version__ = "0.1.0"
__all__ = ["Pilot", "PilotLR", "Task", "fit", "param_groups"]
_HOMES = {
    "Pilot": "pilot",
    "PilotLR": "scheduler",
    "Task": "tasks.own",
    "fit": "fitting",
    "param_groups": "watch.roles",
}

register()


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and light subprocesses do not pay for importing torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"lrpilot.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
