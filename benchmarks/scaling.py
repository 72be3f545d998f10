"""Two workers against one, and time and memory at ten times the data and the environments."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch
from common import hardware, run_trainer, seconds

import lrpilot  # noqa: F401
from lrpilot.data import load_splits


def episodes_an_hour(workers, episodes, threads):
    """From the gaps between each worker's episodes, so start-up is left out."""
    flags = f"--workers {workers} --max-episodes {episodes * workers} --from-scratch --gpu-ids -1"
    flags += " --max-steps 10 --test-interval 9999 --test-episodes 1"
    with tempfile.TemporaryDirectory() as folder:
        records = run_trainer(flags, folder, cores=workers * threads)
    total = 0.0
    for rank in range(workers):
        times = [r["time"] for r in records if r["kind"] == "episode" and r["rank"] == rank]
        total += 3600 * (len(times) - 1) / (times[-1] - times[0])
    return total


def one_episode(count, dataset):
    torch.set_num_threads(1)
    env = gymnasium.make_vec(
        "LRPilot-v0", count, architecture="mlp", dataset=dataset, val_freq=30, initial_lr=1e-3
    )
    env.reset(seed=0)
    took = seconds(lambda: [env.step(np.zeros((count, 1))) for _ in range(30)])
    return took, psutil.Process().memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10, help="for each worker")
    args = parser.parse_args()
    print(hardware())
    one, two = (episodes_an_hour(workers, args.episodes, threads=1) for workers in (1, 2))
    print(
        f"ResNet18 episodes of 50 steps an hour: {one:.0f} and {two:.0f}, ratio {two / one:.2f}\n"
    )

    print("| `mlp` trainees | Images | Seconds an episode | Memory, MB |\n" + "| --- " * 4 + "|")
    train = load_splits().train
    with tempfile.TemporaryDirectory() as folder:
        for count, copies in ((16, 1), (16, 10), (160, 1)):
            path = str(Path(folder, f"{copies}.npz"))
            np.savez(path, x=np.tile(train.x, (copies, 1, 1, 1)), y=np.tile(train.y, copies))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                took, memory = fresh.submit(one_episode, count, path).result()
            print(f"| {count} | {copies * len(train.y):,} | {took:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
