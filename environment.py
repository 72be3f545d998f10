"""From flags to a wrapped environment."""

import functools
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run.records import literal, scrubbed
from lrpilot.run.settings import Settings, env_keywords
from lrpilot.tasks.user_code import load_module

_LARGEST_FLAT_IMAGE = 4096  # values


def _make_other(env_id: str, args: Settings, extra: dict[str, Any]) -> gymnasium.Env:
    if ":" in env_id:
        load_module(env_id.partition(":")[0])
    keywords: Any = {
        key: literal(text) for key, _, text in (p.partition("=") for p in args.env_kwargs or ())
    }
    atari = env_id.startswith("ALE/") or "NoFrameskip" in env_id
    if atari and not (find_spec("ale_py") and find_spec("cv2")):
        raise UserError(f'--env {env_id} needs Atari: run pip install ".[atari]" in the checkout.')
    try:
        if atari and keywords.get("obs_type") != "ram":
            env = gymnasium.make(f"ale_py:{env_id}", **{"frameskip": 1} | keywords | extra)
            env = wrappers.AtariPreprocessing(env, frame_skip=1 if "frameskip" in keywords else 4)
            return wrappers.TimeLimit(env, limit) if (limit := args.max_episode_length) else env
        return gymnasium.make(
            "ale_py:" * atari + env_id, args.max_episode_length, **keywords | extra
        )
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        cure = " Check --env-kwargs." * bool(keywords)
        cause = scrubbed(str(error), args.env_kwargs or ())  # Gymnasium quotes every keyword
        raise UserError(f"--env {env_id} cannot be made: {cause}{cure}") from error


def _as_image(env: gymnasium.Env, frames: int) -> gymnasium.Env:
    """[frames * channels, height, width], in the observation's own type."""
    seen: Any = env.observation_space
    channels_last = len(seen.shape) == 3 and seen.shape[2] < seen.shape[0]

    def arrange(stacked: Any) -> np.ndarray:
        stacked = np.moveaxis(stacked, 3, 1) if channels_last else stacked
        return stacked.reshape(-1, *stacked.shape[-2:])

    stack = wrappers.FrameStackObservation(env, frames)
    low, high = (arrange(np.stack([bound] * frames)) for bound in (seen.low, seen.high))
    return wrappers.TransformObservation(stack, arrange, spaces.Box(low, high, dtype=seen.dtype))


def _observing(env: gymnasium.Env, args: Settings) -> gymnasium.Env:
    seen = env.observation_space
    is_image = isinstance(seen, spaces.Box) and len(seen.shape) in (2, 3)
    if is_image and args.model == "CONV":
        return _as_image(env, args.stack_frames)
    if not seen.is_np_flattenable or (is_image and spaces.flatdim(seen) > _LARGEST_FLAT_IMAGE):
        cure = "add --model CONV" if is_image else "use a vector, an image, or a Dict of vectors"
        raise UserError(f"--env {args.env} observes {seen}; {cure}.")
    if not isinstance(seen, spaces.Box) or len(seen.shape) != 1:
        env = wrappers.FlattenObservation(env)
    if args.stack_frames > 1:
        env = wrappers.FlattenObservation(wrappers.FrameStackObservation(env, args.stack_frames))
    return env


def _acting(env: gymnasium.Env, env_id: str) -> gymnasium.Env:
    action = env.action_space
    if isinstance(action, spaces.MultiDiscrete):
        counts = spaces.MultiDiscrete(action.nvec.ravel())
        return wrappers.TransformAction(
            env, lambda a: (action.start + a.reshape(action.shape)).astype(action.dtype), counts
        )
    if not isinstance(action, spaces.Box | spaces.Discrete):
        raise UserError(
            f"--env {env_id} acts in {action}; use a Box or a Discrete or MultiDiscrete action."
        )
    if isinstance(action, spaces.Discrete) and action.start:
        return wrappers.TransformAction(env, lambda a: a + action.start, spaces.Discrete(action.n))
    if isinstance(action, spaces.Box) and len(action.shape) != 1:
        flat = spaces.flatten_space(action)
        return wrappers.TransformAction(env, lambda a: np.reshape(a, action.shape), flat)
    return env


def create_env(env_id: str, args: Settings, device: str = "cpu", **extra: Any) -> gymnasium.Env:
    """One environment that observes a vector or an image, with an action that is flat or counts
    from 0. `extra` are further keywords for ids other than ours."""
    if env_id in ENV_IDS:
        return gymnasium.make(env_id, device=device, **env_keywords(env_id, args))
    return _acting(_observing(_make_other(env_id, args, extra), args), env_id)


def create_vector_env(
    env_id: str, args: Settings, num_envs: int, device: str = "cpu", whole_episodes: bool = False
) -> VectorEnv:
    """Resets on the step after an end. With `whole_episodes` ours rest instead, to save work."""
    if env_id in ENV_IDS:
        mode = AutoresetMode.DISABLED if whole_episodes else AutoresetMode.NEXT_STEP
        keywords = env_keywords(env_id, args)
        keywords["device"] = device
        return gymnasium.make_vec(env_id, num_envs, autoreset_mode=mode, **keywords)
    return SyncVectorEnv([functools.partial(create_env, env_id, args)] * num_envs)
