"""From flags to a wrapped environment."""

import functools

import gymnasium
import numpy as np
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run.settings import Settings, env_keywords
from lrpilot.tasks.user_code import load_module


def use_device(gpu_id: int) -> str:
    """Make a GPU this process's own before anything can open a context on GPU 0."""
    if gpu_id < 0:
        return "cpu"
    torch.cuda.set_device(gpu_id)
    return f"cuda:{gpu_id}"


def create_env(env_id: str, args: Settings, device: str = "cpu") -> gymnasium.Env:
    """One environment with a flat observation, and an action that is flat or counts from 0."""
    if env_id in ENV_IDS:
        return gymnasium.make(env_id, device=device, **env_keywords(env_id, args))
    if ":" in env_id:
        load_module(env_id.partition(":")[0])
    try:
        env = gymnasium.make(env_id)
    except gymnasium.error.Error as error:
        raise UserError(f"--env {env_id} cannot be made: {error}") from error
    seen, action = env.observation_space, env.action_space
    if not seen.is_np_flattenable or len(seen.shape or ()) > 1:
        raise UserError(f"--env {env_id} observes {seen}; use a vector, or a Dict of them.")
    if not isinstance(seen, spaces.Box):
        env = wrappers.FlattenObservation(env)
    if not isinstance(action, spaces.Box | spaces.Discrete):
        raise UserError(f"--env {env_id} acts in {action}; use a Box or a Discrete action.")
    if isinstance(action, spaces.Discrete) and action.start:
        return wrappers.TransformAction(env, lambda a: a + action.start, spaces.Discrete(action.n))
    if isinstance(action, spaces.Box) and len(action.shape) != 1:
        flat = spaces.flatten_space(action)
        return wrappers.TransformAction(env, lambda a: np.reshape(a, action.shape), flat)
    return env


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
