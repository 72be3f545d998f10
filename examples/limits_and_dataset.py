"""Iterate over four CartPoles as a data set, until 20 episodes have ended."""

import gymnasium as gym
from torch.utils.data import DataLoader

from lrpilot.wrappers import EnvDataset, EpisodeLimit, ObservationLimit


def main() -> None:
    envs = ObservationLimit(gym.make_vec("CartPole-v1", num_envs=4), max_steps=10_000)
    dataset = EpisodeLimit(EnvDataset(envs), max_episodes=20)
    dataset.reset(seed=0)

    total = 0.0
    for observations in DataLoader(dataset, batch_size=None):  # [4, 4] tensors
        leaning_right = observations[:, 2] > 0
        total += dataset.send(leaning_right.long()).sum()

    print(f"{dataset.count} episodes, {envs.count} observations, total reward {total:.0f}")
    print(f"closed: {dataset.is_closed}")


if __name__ == "__main__":
    main()
