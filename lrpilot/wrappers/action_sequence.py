"""Several actions as one step."""

from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from lrpilot.errors import UserError
from lrpilot.wrappers.base import Step, positive


class ActionSequence(gym.Wrapper, RecordConstructorArgs):
    """Plays `n` actions in order, and returns the last observation and the sum of the rewards.

    The end of an episode cuts the sequence short: `info["actions_played"]` says where.
    """

    def __init__(self, env: gym.Env, n: int) -> None:
        if isinstance(env, VectorEnv):
            raise UserError(
                "a vector environment cannot pause one sub-environment whose episode has ended: "
                "put ActionSequence around each of them instead"
            )
        RecordConstructorArgs.__init__(self, n=n)
        gym.Wrapper.__init__(self, env)
        self.n = positive("n", n)
        self.action_space = batch_space(env.action_space, self.n)

    def step(self, action: Any) -> Step:
        sequence = list(iterate(self.action_space, action))
        if len(sequence) != self.n:
            raise UserError(f"expected a sequence of {self.n} actions, got {len(sequence)}")
        rewards = []
        for single in sequence:
            observation, reward, terminated, truncated, info = self.env.step(single)
            rewards.append(float(reward))
            if terminated or truncated:
                break
        info = {**info, "actions_played": len(rewards)}
        return observation, sum(rewards), terminated, truncated, info
