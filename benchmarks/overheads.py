"""What the controller costs beside ResNet18: in a worker, and as PilotLR in a user's loop."""

import argparse
import copy
import time
from unittest import mock

import torch
import torch.nn.functional as F
from common import hardware, seconds

from lrpilot import PilotLR, checkpoint, param_groups
from lrpilot.control.features import Observer
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.state import restore
from lrpilot.tasks.making import find_device, make_task
from lrpilot.tasks.options import TaskOptions
from main import build_model, build_optimizers
from train import train


def timed(owner, name, totals):
    method = getattr(owner, name)

    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            totals.append(time.perf_counter() - start)

    return mock.patch.object(owner, name, wrapper)


def worker_share(device, episodes):
    """All of a real worker's loop but the trainee. The features count as the controller's."""
    gpu = device.index if device.type == "cuda" else -1
    args, _ = resolve(
        {"workers": 1, "gpu_ids": (gpu,), "max_episodes": episodes, "controls": "all"}
    )
    model, reporter, trainee, features = build_model(args), Reporter(SharedProgress(args)), [], []
    restore(checkpoint.load(checkpoint.SHIPPED), model, [])
    (optimizer,) = build_optimizers(args, model)
    _receiver, reporter.pipe = torch.multiprocessing.Pipe(duplex=False)
    with (
        timed(EpisodeBatch, "__init__", trainee),
        timed(EpisodeBatch, "reset", trainee),
        timed(EpisodeBatch, "step", trainee),
        timed(Observer, "observe", features),
    ):
        total = seconds(lambda: train(0, args, model, optimizer, reporter))
    return (total - sum(trainee) + sum(features)) / total


def scheduler_share(device, steps, batch_size):
    """PilotLR's work with roles and all controls, hooks included, over the rest of a ResNet18 loop.

    On a GPU its waits for the device are counted too, so this is an upper bound there.
    """
    task = make_task(TaskOptions(batch_size=batch_size), device, steps, 1)
    model, own = task.new_model(0), []
    optimizer = torch.optim.Adam(param_groups(model))
    x, y = task.data.train.batch(torch.arange(4096, device=device))
    F.cross_entropy(copy.deepcopy(model)(x[:batch_size]), y[:batch_size]).backward()
    scheduler = PilotLR(optimizer, steps, verbose=False)

    def loop():
        for _ in range(steps):
            index = torch.randint(len(x), (batch_size,), device=device)
            loss = F.cross_entropy(model(x[index]), y[index])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step(loss)

    sensor = type(scheduler._sensor)
    with (
        timed(PilotLR, "step", own),
        timed(sensor, "_stepped", own),
        timed(sensor, "_starting", own),
    ):
        total = seconds(loop)
    return sum(own) / (total - sum(own))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = find_device(args.device)
    print(hardware(device))
    print(f"Controller, sharing and logging in a worker: {worker_share(device, args.episodes):.2%}")
    print(f"PilotLR over {args.steps} steps of 32: {scheduler_share(device, args.steps, 32):.2%}")


if __name__ == "__main__":
    main()
