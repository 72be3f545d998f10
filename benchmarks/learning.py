"""Does the trainer learn? Each best checkpoint is scored on seeds that did not choose it.

`control` trains on CartPole-v1 and Pendulum-v1. `rates` trains from scratch on LRPilot-v0 with the
`mlp` trainee, and sets the result beside a sweep of the base schedule.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import hardware, run_trainer

from lrpilot import checkpoint
from lrpilot.compare.settings import ADAM_RATES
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


def sweep():
    """An action of 0 keeps the level, so this is the base schedule on the very same episodes."""
    losses = {}
    for rate in ADAM_RATES:
        args, _ = resolve({"architecture": "mlp", "initial_lr": rate, "gpu_ids": (-1,)})
        env, finals = evaluation_env(args, 1), []
        for seed in SEEDS:
            env.reset(seed=seed)
            finals += [
                [env.step(np.zeros((1, 1))) for _ in range(args.max_steps)][-1][4]["val_loss"]
            ]
        losses[rate] = np.mean(finals)
    return min(losses.items(), key=lambda item: item[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("control", "rates"))
    parser.add_argument("--algos", nargs="+", choices=CONTROL, default=CONTROL)
    parser.add_argument("--seeds", nargs="+", type=int, default=(1, 2, 3))
    parser.add_argument("--max-time", type=int, default=600, help="for `rates`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    if args.part == "rates":
        rate, best = sweep()
        print(f"Best of the sweep: {best:.4f} at {rate:g}", flush=True)
    for algo, seed in ((algo, seed) for algo in args.algos for seed in args.seeds):
        flags = f"--algo {algo} --seed {seed}"
        if args.part == "rates":
            flags += f" --architecture mlp --from-scratch --max-time {args.max_time}"
            result, state = train_and_score(flags)
            loss = result["val_loss_mean"]
            print(f"{flags}: {loss:.4f}, ratio {loss / best:.3f}, {state['episodes']} episodes")
            continue
        for env, limit, enough in CONTROL[algo]:
            budget = f"--env {env} --max-time {limit} --target-score {enough}"
            result, state = train_and_score(f"{flags} {budget}")
            score, took = result["reward_mean"], state["seconds"]
            print(f"{env} {flags}: {score:.1f}, saved after {took:.0f} s", flush=True)


if __name__ == "__main__":
    main()
