"""The checkpoint file: one dict of plain values and tensors. docs/api.md lists the keys."""

import io
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from lrpilot.control.actor import Actor, ActorSpec
from lrpilot.control.controls import ACTIONS
from lrpilot.control.formats import FORMAT, upgraded_checkpoint
from lrpilot.control.formulations import PILOT
from lrpilot.control.rules import ALL_FEATURES, LEVEL_FEATURES
from lrpilot.errors import UserError
from lrpilot.files import write_atomically

SHIPPED = Path(__file__).parent / "pretrained" / "controller.dat"
SHIPPED_PILOT = SHIPPED.with_name("pilot.dat")
_KEYS = {
    "episodes": int,
    "updates": int,
    "steps": int,
    "actor": dict,
    "model": dict,
    "optimizers": list,
    "settings": dict,
}


def shipped_for(controls: str, pilot: bool = False) -> Path:
    """A controller of all controls needs features that the level's environment lacks."""
    if controls != "all":
        return SHIPPED.with_name("level.dat")
    return SHIPPED_PILOT if pilot else SHIPPED


def save(state: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_atomically(path, buffer.getvalue())


def load(path: str | os.PathLike) -> dict[str, Any]:
    """Never runs code from the file."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the checkpoint {path}: {error.strerror}. Give the path of a .dat file "
            "that the trainer wrote."
        ) from error
    foreign = f"{path} is not an lrpilot checkpoint"
    cure = "Use a .dat file that the trainer wrote."
    if content and not content.startswith(b"PK"):
        raise UserError(f"{foreign}. {cure}")
    if not _whole(content):
        raise UserError(
            f"{path} is truncated or damaged. Copy it again, or use the run's other .dat."
        )
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(f"{foreign}: it is not plain values and tensors. {cure}") from error
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise UserError(f"{foreign}: it has no format number. {cure}")
    if state["format"] > FORMAT:
        raise UserError(
            f"{path} has format {state['format']}, which is newer than this lrpilot's {FORMAT}. "
            "Upgrade lrpilot."
        )
    if missing := [key for key, kind in _KEYS.items() if not isinstance(state.get(key), kind)]:
        raise UserError(f"{foreign}: it lacks {', '.join(missing)}. {cure}")
    try:
        state = upgraded_checkpoint(state)
        actor_of(state)
    except UserError:
        raise
    except (AttributeError, TypeError, KeyError, ValueError, RuntimeError) as error:
        raise UserError(f"{foreign}: its weights do not fit its settings. {cure}") from error
    return state


def _whole(content: bytes) -> bool:
    """torch.load does not check the archive's checksums, so a flipped bit would pass."""
    try:
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # damage to the archive's index raises half a dozen kinds
        return False


def build_actor(spec: dict[str, Any], weights: dict[str, torch.Tensor]) -> Actor:
    """On the CPU in float32, whatever the caller's defaults, and leaving its random state alone."""
    needed = {*spec.get("features", ()), *spec.get("controls", ())}
    if unknown := needed - {*ALL_FEATURES, *ACTIONS}:
        raise UserError(
            f"The controller needs {', '.join(sorted(unknown))}, which this lrpilot lacks. "
            "Upgrade lrpilot."
        )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        actor = Actor(ActorSpec(**spec))
    for parameter in actor.parameters():
        parameter.data = parameter.data.float()
    actor.load_state_dict(weights)
    actor.refresh()
    return actor


def actor_of(state: dict[str, Any]) -> Actor:
    model = state["model"]
    weights = {key.removeprefix("actor."): model[key] for key in model if key.startswith("actor.")}
    return build_actor(state["actor"], weights)


def names_for(env_id: str, controls: str, loaded: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `features` and `controls` of an actor that is to be trained, for its `ActorSpec`.

    They are the present tables, but a `loaded` controller of the level keeps to its own features.
    """
    if env_id != PILOT:
        return {}
    if controls == "all":
        return {"features": list(ALL_FEATURES), "controls": list(ACTIONS)}
    own = loaded and loaded["settings"]["controls"] == "level" and loaded["actor"].get("features")
    return {"features": own or list(LEVEL_FEATURES), "controls": list(ACTIONS[:1])}


def action_shape(space: spaces.Space) -> dict[str, Any]:
    """The fields of `ActorSpec` that an action space decides."""
    if isinstance(space, spaces.Box):
        low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
        return {"actions": len(low), "low": low, "high": high}
    if isinstance(space, spaces.MultiDiscrete):
        return {"actions": int(space.nvec.sum()), "parts": space.nvec.tolist()}
    assert isinstance(space, spaces.Discrete)
    return {"actions": int(space.n)}


def check_fits(spec: ActorSpec, env: VectorEnv, path: str | os.PathLike) -> None:
    shape = action_shape(env.single_action_space)
    sizes = (math.prod(env.single_observation_space.shape or ()), shape["actions"])
    ours = (spec.env_sizes, spec.low is not None, spec.parts)
    if (sizes, "low" in shape, shape.get("parts")) != ours:
        raise UserError(
            f"{path} was trained on other observations or actions. Leave out the flags that "
            "change them, such as --env, --controls and --stack-frames."
        )
