"""Change the task between episodes: a CartPole's gravity, then the network being trained."""

import gymnasium as gym
import numpy as np

from lrpilot.wrappers import EpisodeLimit, MultiTaskEnvironment


def cart_poles() -> None:
    tasks = [{"gravity": 1.6}, {"gravity": 9.8}, {"gravity": 24.8}]
    env = MultiTaskEnvironment(gym.make("CartPole-v1"), tasks, add_task_id=True)
    for _ in tasks:
        observation, _ = env.reset()
        steps, done = 0, False
        while not done:
            observation, _, terminated, truncated, _ = env.step(int(observation["x"][2] > 0))
            steps, done = steps + 1, terminated or truncated
        print(f"task {observation['task_labels']} {tasks[env.task_id]}: {steps} steps")


def trainees() -> None:
    tasks = [
        {"architecture": "mlp", "batch_size": 16},
        {"architecture": "mlp", "batch_size": 64},
        {"architecture": "lenet5", "batch_size": 32},
    ]
    envs = gym.make_vec(
        "LRPilot-v0", num_envs=2, architecture="mlp", max_steps=5, update_freq=2, val_size=100
    )
    envs = EpisodeLimit(MultiTaskEnvironment(envs, tasks, add_task_info=True), max_episodes=4)
    envs.reset(seed=0)
    while not envs.is_closed:
        _, _, terminated, truncated, info = envs.step(np.ones(envs.action_space.shape))
        for i in np.flatnonzero(terminated | truncated):
            print(f"environment {i} {info['task'][i]}: validation loss {info['val_loss'][i]:.3f}")


def main() -> None:
    cart_poles()
    trainees()


if __name__ == "__main__":
    main()
