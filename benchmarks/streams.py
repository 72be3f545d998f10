"""Episodes an hour of ResNet18 environments that run side by side, against one alone."""

import argparse

import gymnasium
import numpy as np
from common import hardware, side_by_side

import lrpilot  # noqa: F401


def episodes(count, **options):
    env = gymnasium.make_vec("LRPilot-v0", count, controls="all", val_freq=30, **options)

    def work():
        env.reset()
        while not env.step(np.zeros(env.action_space.shape))[2].all():
            pass

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--num-envs", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    works = {n: episodes(n, device=args.device, steps=args.steps) for n in [1, *args.num_envs]}
    times = side_by_side(works, rounds=3)
    print(hardware(args.device))
    for count, taken in times.items():
        print(f"{count}: {3600 * count / taken:,.0f} episodes/h, {count * times[1] / taken:.2f}")


if __name__ == "__main__":
    main()
