"""BipedalWalker-v3 for a fixed time, beside Stable-Baselines3's PPO. It needs `pip install box2d`.

Each entrant has one core to itself, and its last policy is scored without noise on 20 fresh seeds.
The other PPO has its settings for this task from RL Baselines3 Zoo, and no LSTM.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from common import hardware, run_trainer

from lrpilot import checkpoint
from lrpilot.run.settings import resolve
from test import evaluate, evaluation_env

ENV, SEEDS = "BipedalWalker-v3", range(1000, 1020)
ZOO = {"n_steps": 2048, "batch_size": 64, "gamma": 0.999, "n_epochs": 10, "clip_range": 0.18}


def ours(seconds, flags):
    with tempfile.TemporaryDirectory() as folder:
        run_trainer(
            f"--env {ENV} --workers 1 --max-time {seconds} --test-interval inf {flags}", folder
        )
        state = checkpoint.load(Path(folder, "trained_models", f"{ENV}.dat"))
    env = evaluation_env(resolve(state["settings"])[0], len(SEEDS))
    result = evaluate(checkpoint.actor_of(state), env, SEEDS)
    return state["steps"], result["reward_mean"], result["reward_std"]


def theirs(seconds, flags):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    end, env = time.monotonic() + seconds, VecNormalize(make_vec_env(ENV, 32, 1), gamma=0.999)
    model = PPO("MlpPolicy", env, seed=1, device="cpu", **ZOO)
    model.learn(10**10, lambda *_: time.monotonic() < end)
    test = VecNormalize(make_vec_env(ENV, len(SEEDS), SEEDS[0]), training=False, norm_reward=False)
    test.obs_rms = env.obs_rms
    return model.num_timesteps, *evaluate_policy(model, test, len(SEEDS))


def on_core(core, entrant, *settings):
    os.sched_setaffinity(0, [core])
    torch.set_num_threads(1)
    return entrant(*settings)


def main():
    entrants = {"lrpilot": ours, "stable-baselines3": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--flags", default="--algo ppo", help="of main.py")
    args, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    print(hardware())
    with ProcessPoolExecutor(min(2, len(cores)), get_context("spawn")) as pool:
        runs = {
            name: pool.submit(
                on_core, cores[i % len(cores)], entrant, 60 * args.minutes, args.flags
            )
            for i, (name, entrant) in enumerate(entrants.items())
        }
        for name, run in runs.items():
            print(
                "{}: {:,} steps, score {:.0f} (standard deviation {:.0f})".format(
                    name, *run.result()
                )
            )


if __name__ == "__main__":
    main()
