"""Training speed of the environments against a plain PyTorch loop, on one thread.

The environment's side is a whole `env.step`: batches from bytes, the steps, and the features.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from common import hardware, plain_loop, seconds, side_by_side
from torch import nn

import lrpilot  # noqa: F401
from lrpilot.data import load_splits
from lrpilot.fast.conv import axes_of


def colour_images(folder):
    """32x32 RGB without a download: each channel is a padded image of the shipped data."""
    train = load_splits().train
    x = np.pad(train.x, ((0, 0), (0, 0), (2, 2), (2, 2)))
    x = np.concatenate([x, np.roll(x, 1, axis=0), np.roll(x, 2, axis=0)], axis=1)
    np.savez(Path(folder, "colour.npz"), x=x, y=train.y)
    return str(Path(folder, "colour.npz"))


def race(count, steps, rounds, **options):
    # Windows grow through an episode, so start in its middle, where they have about `steps` steps.
    decisions = 40 * rounds
    env = gymnasium.make_vec(
        "LRPilot-v0", count, max_steps=decisions, update_freq=steps, val_freq=decisions, **options
    )
    env.reset(seed=0)
    batch = env.unwrapped.batch
    for episode in batch.episodes.values():
        schedule = episode.schedule
        schedule.decision, schedule.level = (decisions - rounds) // 2, 1e-3
        schedule.end = round(schedule.total_steps * (schedule.decision / decisions) ** 2)
        episode.controller.step = schedule.end
    task, taken = batch.trainee_rows[0][0].task, []

    def ours():
        env.step(np.zeros(env.action_space.shape))
        taken.append(schedule.end - schedule.begin)

    loops = [plain_loop(task, steps, seed) for seed in range(count)]
    times = side_by_side({"plain": lambda: [loop() for loop in loops], "ours": ours}, rounds)
    images = count * task.batch_size
    return images * steps / times["plain"], images * np.median(taken[1:]) / times["ours"], task


def useful_flops(task):
    """For one image, forward and backward, counting only products that touch data."""
    model, products = task.new_model(0).eval(), []

    def count(layer, inputs):
        if isinstance(layer, nn.Linear):
            products.append(3 * layer.weight.numel())
        elif isinstance(layer, nn.Conv2d):
            rows, columns = axes_of(layer, inputs[0].shape[2:])
            pairs = len(rows.pairs) * len(columns.pairs) * layer.in_channels * layer.out_channels
            products.append(pairs * (3 if products else 2))  # the image needs no gradient

    for layer in model.modules():
        layer.register_forward_pre_hook(count)
    model(task.data.train.batch(torch.arange(1, device=task.device))[0])
    return 2 * sum(products)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", help="architectures to run")
    parser.add_argument("--precision", default="auto", help="of the environment, such as bf16")
    parser.add_argument("--controls", default="level", choices=("level", "all"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(args.device))
    print("| Work | Plain loop, images/s | lrpilot, images/s | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        colour, notes = colour_images(folder), []
        for architecture, count, dataset, batch_size, steps in [
            ("resnet18", 1, colour, 64, 5),
            ("mlp", 16, "fashion-mini", 32, 50),
            ("resnet18-cifar", 1, colour, 64, 1),
            ("lenet5", 1, colour, 64, 50),
        ]:
            if args.only and architecture not in args.only:
                continue
            options = {"architecture": architecture, "dataset": dataset, "batch_size": batch_size}
            options |= {"precision": args.precision, "controls": args.controls}
            steps = steps if args.device == "cpu" else max(steps, 30)
            plain, ours, task = race(count, steps, args.rounds, device=args.device, **options)
            shape = "x".join(map(str, task.data.input_shape))
            work = f"{count} `{architecture}`, {shape}, batch {batch_size}"
            print(f"| {work} | {plain:,.0f} | {ours:,.0f} | {ours / plain:.2f} |", flush=True)
            if architecture == "resnet18" and args.device == "cpu":
                a = torch.randn(1536, 1536)
                peak = 2 * 1536**3 / min(seconds(lambda a=a: a @ a) for _ in range(10))
                useful = ours * useful_flops(task)
                notes.append(
                    f"resnet18: {useful / 1e9:.0f} useful GFLOP/s, {useful / peak:.0%} of the "
                    f"core's float32 matrix-product peak of {peak / 1e9:.0f}"
                )
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
