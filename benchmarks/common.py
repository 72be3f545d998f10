"""Timing that is fair on a noisy machine, and the plain loop to measure against."""

import platform
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def hardware(device="cpu"):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, torch {torch.__version__}"


def seconds(work):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def side_by_side(works, rounds):
    """Median seconds of each. They take turns, so that a slow spell hits them all."""
    for work in works.values():
        work()
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in works}


def plain_loop(task, steps, seed=0):
    """Stock modules and default Adam, on float tensors that are already scaled and in memory."""
    model, size = task.new_model(seed), task.batch_size
    optimizer = torch.optim.Adam(model.parameters())
    x, y = task.data.train.batch(torch.arange(min(4096, len(task.data.train)), device=task.device))

    def work():
        for _ in range(steps):
            index = torch.randint(len(x), (size,), device=x.device)
            optimizer.zero_grad()
            F.cross_entropy(model(x[index]), y[index]).backward()
            optimizer.step()

    return work
