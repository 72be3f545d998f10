"""A learning-rate scheduler that is learned by reinforcement learning.

Importing the package registers its Gymnasium environments.
"""

from typing import TYPE_CHECKING, Any

from lrpilot.envs import register

if TYPE_CHECKING:
    from lrpilot.scheduler import PilotLR

__version__ = "0.1.0"
__all__ = ["PilotLR"]

register()


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and light subprocesses do not pay for importing torch.
    if name == "PilotLR":
        from lrpilot.scheduler import PilotLR

        return PilotLR
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
