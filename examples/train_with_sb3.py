"""Stable-Baselines3 trains on lrpilot's environments. Needs `pip install stable-baselines3`."""

import argparse

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import lrpilot  # noqa: F401  (registers the environments)

ENVS = ["LRPilot-v0", "AdaptiveLearningRate-v0", "AdaptiveLearningRateContinuous-v0"]


def make_env(env_id: str) -> gym.Env:
    return gym.make(
        env_id, architecture="mlp", max_steps=8, update_freq=2, batch_size=32, val_size=100
    )


def main(argv: list[str] | None = None) -> PPO:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", choices=ENVS, default=ENVS[0])
    parser.add_argument("--steps", type=int, default=4096)
    args = parser.parse_args(argv)

    envs = make_vec_env(lambda: make_env(args.env), n_envs=2, seed=0)
    # The features of the AdaptiveLearningRate environments differ by orders of magnitude.
    envs = VecNormalize(envs, norm_reward=False)
    # Discounting would reward a greedy, early drop in the rate.
    model = PPO("MlpPolicy", envs, n_steps=16, batch_size=32, gamma=1.0, seed=0, device="cpu")

    def score() -> float | list[float]:
        envs.seed(1)
        return evaluate_policy(model, envs, n_eval_episodes=4, deterministic=True)[0]

    print(f"return before training: {score():.3f}")
    model.learn(args.steps)
    envs.training = False
    print(f"return after {model.num_timesteps} steps: {score():.3f}")
    envs.close()
    return model


if __name__ == "__main__":
    main()
