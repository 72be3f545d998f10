"""From the live run to a checkpoint's dict, and back."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lrpilot import __version__, checkpoint
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run.progress import SharedProgress
from lrpilot.run.records import shareable
from lrpilot.run.settings import Settings, discount_for


def snapshot(
    args: Settings, model: Any, optimizers: Sequence[Optimizer], progress: SharedProgress
) -> dict[str, Any]:
    """A private copy, taken while the workers go on."""
    settings = shareable(vars(args)) | {"gamma": discount_for(args, model.actor.discrete)}
    return {
        "format": checkpoint.FORMAT,
        "version": __version__,
        **progress.totals(),
        "seconds": progress.seconds,
        "best_score": progress.best_score,
        "settings": settings,
        "actor": model.actor.spec.stored(),
        "model": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "optimizers": [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers],
        "spent": progress.spent(),
    }


def digest(model: Any) -> str:
    """Equal on two machines only if their weights are."""
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:12]


def restore(state: dict[str, Any], model: Any, optimizers: Sequence[Optimizer]) -> None:
    """Load into the shared tensors. The flags, not the file, set the optimizers' settings."""
    try:
        older, spec = checkpoint.actor_of(state), model.actor.spec
        if (older.spec.features, older.spec.controls) != (spec.features, spec.controls):
            model.actor.inherit(older)  # the critic and the optimizers start anew
            return
        model.load_state_dict(state["model"])
        saved = state["optimizers"]
        for i, optimizer in enumerate(optimizers if saved else []):
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({**saved[i % len(saved)], "param_groups": groups})
    except (RuntimeError, KeyError, ValueError, TypeError) as error:
        raise UserError(
            "The checkpoint's weights do not fit this environment's observations and actions. "
            "Resume on the environment that it was trained on, or start a new run."
        ) from error


def same_test(state: dict[str, Any], args: Settings) -> bool:
    """Whether a score in `state` still holds. Data and code can change under the same flags."""
    fixed = args.env not in ENV_IDS and ":" not in args.env
    return fixed and state["settings"].get("test_episodes") == args.test_episodes
