"""How widely the family's best rate varies, and how a controller does on tasks it has not met."""

import argparse

import gymnasium
import numpy as np
import torch
from common import hardware

from lrpilot import checkpoint
from lrpilot.control.rules import warmup_and_decay
from lrpilot.trainees.stack import Stack

RATES = 10 ** np.arange(-5, 0.6, 0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=60)
    parser.add_argument("--checkpoint", default=checkpoint.SHIPPED)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    actor = checkpoint.actor_of(checkpoint.load(args.checkpoint))
    env = gymnasium.make("LRPilot-v0", family=True, val_freq=30, device=args.device)
    best_rates, ratios = [], []
    for seed in range(args.tasks):
        observation, _ = env.reset(seed=seed)
        memory, done, task = actor.initial_state(1), False, env.unwrapped.bank.seats[0][0].task
        while not done:
            action, memory = actor.act(observation[None], memory)
            observation, _, done, _, info = env.step(action[0])
        same_start = int(np.random.default_rng(seed).integers(2**31))
        sweep = Stack(task, [same_start] * len(RATES))
        shape = np.array([warmup_and_decay(step, task.steps) for step in range(task.steps)])
        sweep.train(np.outer(RATES, shape).tolist())
        losses = sweep.evaluate(task.data.val).loss.nan_to_num(np.inf).cpu().numpy()
        best_rates.append(RATES[losses.argmin()])
        ratios.append(np.inf if info["diverged"] else info["val_loss"] / losses.min())
    print(hardware(args.device))
    low, high = np.percentile(best_rates, (5, 95), method="nearest")
    print(
        f"Best rate: {min(best_rates):.0e} to {max(best_rates):.0e}; 90% in {low:.0e} to {high:.0e}"
    )
    print(
        f"Over the best of {len(RATES)} rates on {args.tasks} tasks: geometric mean "
        f"{np.exp(np.log(ratios).mean()):.3f}, median {np.median(ratios):.3f}, "
        f"worst {max(ratios):.3f}"
    )


if __name__ == "__main__":
    main()
