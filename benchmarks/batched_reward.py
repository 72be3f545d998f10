"""One reward network in the parent, against one in every subprocess: time and memory.

Both sides step the same Pendulum episodes in spawned processes, and must agree on the rewards.
"""

import argparse
import functools
import statistics
import time
from contextlib import closing
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
import psutil

# Spawned processes import this file. Those that have no network must not pay for torch.
if TYPE_CHECKING:
    import torch

ROUNDS = 5
MIB = 2**20


def reward_network(width: int, device: str) -> "torch.nn.Module":
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), *hidden, nn.Linear(width, 1)).to(device)


class OwnNetwork(gym.Wrapper):
    def __init__(self, width: int, device: str) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.network = reward_network(width, device).requires_grad_(False)
        self.device = device

    def step(self, action: np.ndarray) -> tuple:
        import torch

        observation, _, *rest = self.env.step(action)
        reward = self.network(torch.from_numpy(observation).to(self.device)).item()
        return observation, reward, *rest


def batched(args: argparse.Namespace) -> gym.vector.VectorEnv:
    from lrpilot.wrappers import BatchedReward, spawn_cpu_envs

    envs = spawn_cpu_envs([functools.partial(gym.make, "Pendulum-v1")] * args.num_envs)
    return BatchedReward(envs, reward_network(args.width, args.device))


def per_subprocess(args: argparse.Namespace) -> gym.vector.VectorEnv:
    factory = functools.partial(OwnNetwork, args.width, args.device)
    return gym.vector.AsyncVectorEnv([factory] * args.num_envs, context="spawn")


def host_memory() -> float:
    """MiB in this process and its children. PSS, unlike RSS, counts a shared library once."""
    parent = psutil.Process()
    usage = [process.memory_full_info() for process in (parent, *parent.children())]
    return sum(getattr(each, "pss", each.uss) for each in usage) / MIB


def measure(envs: gym.vector.VectorEnv, args: argparse.Namespace) -> tuple[dict, np.ndarray]:
    import torch

    actions = np.random.default_rng(0).uniform(-2, 2, (args.steps, args.num_envs, 1))
    seconds = []
    for _ in range(1 + ROUNDS):
        envs.reset(seed=0)
        start = time.perf_counter()
        rewards = [envs.step(batch)[1] for batch in actions]
        seconds.append(time.perf_counter() - start)
    figures = {
        "ms a vector step": 1e3 * statistics.median(seconds[1:]) / args.steps,
        "host memory, MiB": host_memory(),
    }
    if args.device != "cpu":
        free, total = torch.cuda.mem_get_info(args.device)
        figures["GPU memory, MiB"] = (total - free) / MIB
    return figures, np.array(rewards)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--width", type=int, default=1024, help="of the three hidden layers")
    parser.add_argument("--steps", type=int, default=100, help=f"in each of {ROUNDS} timed rounds")
    parser.add_argument("--device", default="cpu", help="cpu, or cuda on an otherwise idle GPU")
    args = parser.parse_args(argv)

    with closing(batched(args)) as envs:
        ours, our_rewards = measure(envs, args)
    del envs
    with closing(per_subprocess(args)) as envs:
        theirs, their_rewards = measure(envs, args)
    np.testing.assert_allclose(our_rewards, their_rewards, atol=1e-4)

    print(f"{args.num_envs} subprocesses, width {args.width}, on {args.device}")
    print(f"{'':18}{'batched':>10}{'per subprocess':>16}{'ratio':>8}")
    for name, value in ours.items():
        print(f"{name:18}{value:10.2f}{theirs[name]:16.2f}{theirs[name] / value:8.2f}")


if __name__ == "__main__":
    main()
