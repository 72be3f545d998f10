"""Environments whose every number can be predicted. Subprocesses import this: keep torch out."""

import os
import sys
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Counter(gym.Env):
    """Observes [steps taken, `level` at the last reset]. The reward is the action."""

    def __init__(self, length=3):
        self.observation_space = gym.spaces.Box(0, 1000, (2,), np.float64)
        self.action_space = gym.spaces.Discrete(10)
        self.length, self.level, self.closes = length, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([0.0, self.level])
        return self.state.copy(), {}

    def step(self, action):
        assert self.state[0] < self.length, "stepped past the end of an episode"
        self.state[0] += 1
        return self.state.copy(), float(action), bool(self.state[0] == self.length), False, {}

    def close(self):
        self.closes += 1

    def process(self):
        return os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), "torch" in sys.modules

    def gpus(self):
        import torch

        return torch.cuda.device_count()


class Tasked(Counter):
    def set_task(self, *, next_level):
        self.level = next_level


def factories(lengths, kind=Counter):
    return [partial(kind, length) for length in lengths]


def counters(lengths, mode=NEXT, kind=Counter):
    return SyncVectorEnv(factories(lengths, kind), autoreset_mode=mode)
