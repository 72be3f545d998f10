"""Seconds to a mean of 450 on CartPole-v1, against Stable-Baselines3. Each side has two cores.

Every entrant is a fresh process that tests 20 episodes without noise about once a second. "Total"
counts from its launch, imports and spawning included; "training" from its first episode's end.
The other libraries run with their defaults, and with eight environments, which is much faster.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

GOAL, LIMIT = 450, 40
OURS = {
    "lrpilot A3C": "",
    "lrpilot A3C, --num-envs 16": "--num-envs 16",
    "lrpilot PPO": "--algo ppo",
}
TUNED = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
TUNED |= {"learning_rate": 1e-3}
TUNED |= {"policy_kwargs": {"lstm_hidden_size": 64, "net_arch": {"pi": [64], "vf": [64]}}}
THEIRS = {
    "A2C, defaults": (False, 1, {}),
    "A2C, 8 environments": (False, 8, {}),
    "RecurrentPPO, defaults": (True, 1, {}),
    "RecurrentPPO, tuned": (True, 8, TUNED),
}


def train_theirs(name, seed):
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    recurrent, count, options = THEIRS[name]
    kind, policy = (RecurrentPPO, "MlpLstmPolicy") if recurrent else (A2C, "MlpPolicy")
    model = kind(
        policy, make_vec_env("CartPole-v1", count, seed), seed=seed, device="cpu", **options
    )
    test_env = make_vec_env("CartPole-v1", 20, seed=1000)
    began = tested = time.time()
    reached = math.inf

    def keep_going(*_):
        nonlocal tested, reached
        if time.time() - tested > 1:
            if evaluate_policy(model, test_env, 20)[0] >= GOAL:
                reached = time.time()
            tested = time.time()
        return reached == math.inf and time.time() - began < LIMIT

    model.learn(10**9, keep_going)
    print(json.dumps([began, reached]))


def race(name, seed):
    from common import run_trainer

    if name in THEIRS:
        launched, command = time.time(), [sys.executable, __file__, "--entrant", name, str(seed)]
        began, reached = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        return reached - launched, reached - began
    flags = f"--env CartPole-v1 --workers 2 --seed {seed} --max-time {LIMIT} --test-interval 1"
    with tempfile.TemporaryDirectory() as folder:
        records = run_trainer(f"{flags} --target-score {GOAL} {OURS[name]}", folder)
    began = min(r["time"] for r in records if r["kind"] == "episode")
    wins = [r["time"] for r in records if r["kind"] == "test" and r["reward_mean"] >= GOAL]
    reached = min(wins, default=math.inf)
    return reached, reached - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=OURS | THEIRS, default=OURS | THEIRS)
    parser.add_argument("--entrant", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if args.entrant:
        return train_theirs(args.entrant[0], int(args.entrant[1]))
    print("| Entrant | Median total | Median training | Total by seed |\n" + "| --- " * 4 + "|")
    for name in args.only:
        totals, training = zip(
            *(race(name, seed) for seed in range(1, args.seeds + 1)), strict=True
        )
        medians = " | ".join(f"{statistics.median(column):.1f}" for column in (totals, training))
        print(f"| {name} | {medians} | {', '.join(f'{t:.0f}' for t in totals)} |", flush=True)


if __name__ == "__main__":
    main()
