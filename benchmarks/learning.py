"""Does the trainer learn CartPole-v1 and Pendulum-v1?

Each best checkpoint is scored on seeds that did not choose it.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from common import hardware, run_trainer

from lrpilot import checkpoint
from lrpilot.run.settings import resolve
from test import evaluate, evaluation_env

# The environment, the time limit, and the test score at which to stop early.
CONTROL = {
    "a3c": [("CartPole-v1", 180, 500), ("Pendulum-v1", 900, -280)],
    "ppo": [("CartPole-v1", 180, 500), ("Pendulum-v1", 600, -190)],
}
SEEDS = range(20)


def train_and_score(flags):
    with tempfile.TemporaryDirectory() as folder:
        run_trainer(f"--workers 2 --gpu-ids -1 {flags}", folder)
        state = checkpoint.load(next(Path(folder).glob("trained_models/*.best.dat")))
    env = evaluation_env(resolve(state["settings"])[0], len(SEEDS))
    return evaluate(checkpoint.actor_of(state), env, SEEDS), state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=CONTROL, default=CONTROL)
    parser.add_argument("--seeds", nargs="+", type=int, default=(1, 2, 3))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    for algo, seed in ((algo, seed) for algo in args.algos for seed in args.seeds):
        flags = f"--algo {algo} --seed {seed}"
        for env, limit, enough in CONTROL[algo]:
            budget = f"--env {env} --max-time {limit} --target-score {enough}"
            result, state = train_and_score(f"{flags} {budget}")
            score, took = result["reward_mean"], state["seconds"]
            print(f"{env} {flags}: {score:.1f}, saved after {took:.0f} s", flush=True)


if __name__ == "__main__":
    main()
