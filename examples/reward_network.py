"""Pendulums step in subprocesses, while one network here scores them all, on the GPU if any."""

from contextlib import closing

import gymnasium as gym

from lrpilot.wrappers import spawn_cpu_envs


def make_env() -> gym.Env:
    return gym.make("Pendulum-v1", max_episode_steps=3)


def main() -> None:
    # Spawned processes import this file, and have no use for torch.
    import torch
    from torch import nn

    from lrpilot.wrappers import BatchedReward

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
    network.to("cuda" if torch.cuda.is_available() else "cpu")

    for when in ("step", "episode"):
        with closing(BatchedReward(spawn_cpu_envs([make_env] * 2), network, when=when)) as envs:
            envs.reset(seed=0)
            envs.action_space.seed(0)
            rewards = [envs.step(envs.action_space.sample())[1] for _ in range(3)]
            print(f"{when}: {[batch.round(3).tolist() for batch in rewards]}")


if __name__ == "__main__":
    main()
