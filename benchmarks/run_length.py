"""What PilotLR loses by not knowing the run's length, over a run of as many steps that knew it."""

import argparse
import functools

import torch
import torch.nn.functional as F
from common import hardware
from torch import nn

from lrpilot import PilotLR, param_groups
from lrpilot.data import load_splits
from lrpilot.intervals import paired_ratio


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 10))


def convnet():
    blocks = [nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2)]
    return nn.Sequential(*blocks, nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))


ADAMW = functools.partial(torch.optim.AdamW, fused=True)
SGD = functools.partial(torch.optim.SGD, momentum=0.9, fused=True)
TASKS = {
    "MLP, AdamW, 200 steps": (mlp, ADAMW, 200),
    "MLP, AdamW, 2,000 steps": (mlp, ADAMW, 2000),
    "MLP, SGD, 800 steps": (mlp, SGD, 800),
    "Convnet, AdamW, 600 steps": (convnet, ADAMW, 600),
}
# The length that the scheduler is told, as a multiple of the true one, and what it is asked later.
KNOWN = (1, None)
WAYS = {
    "No length, `decay()`": (None, "decay"),
    "Planned 3 times too long, `decay()`": (3, "decay"),
    "Planned 3 times too long, cut off": (3, None),
    "Finished at half, then extended": (0.5, "replan"),
}


def final_loss(data, task, way, seed, checkpoint):
    (x, y), (test_x, test_y) = data
    (build, make_optimizer, steps), (told, asked) = task, way
    torch.manual_seed(seed)
    model = build()
    optimizer = make_optimizer(param_groups(model))
    length = told and round(told * steps)
    scheduler = PilotLR(optimizer, length, checkpoint=checkpoint, verbose=False)
    for step, rows in enumerate(torch.randint(len(x), (steps, 32))):
        if asked == "decay" and step == steps * 4 // 5:
            scheduler.decay()
        if asked == "replan" and scheduler.finished:
            scheduler.replan(steps)
        loss = F.cross_entropy(model(x[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
    with torch.no_grad():
        return F.cross_entropy(model.eval()(test_x), test_y).item()


def cell(losses, known):
    ratio, interval = paired_ratio(losses, known)
    if ratio is None:
        return "diverged"
    return f"{ratio:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--checkpoint", help="default: the shipped one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    splits = load_splits("fashion-mini")
    data = [
        (torch.tensor(part.x).view(-1, 1, 28, 28) / 255, torch.tensor(part.y).long())
        for part in (splits.train, splits.test)
    ]
    print(f"{hardware()}; test loss over that of a run that knew its length, with 95% intervals")
    print("| Task | " + " | ".join(WAYS) + " |\n" + "| --- " * (1 + len(WAYS)) + "|")
    for name, task in TASKS.items():
        known, *others = (
            [final_loss(data, task, way, seed, args.checkpoint) for seed in range(args.seeds)]
            for way in (KNOWN, *WAYS.values())
        )
        print(f"| {name} | " + " | ".join(cell(o, known) for o in others) + " |", flush=True)


if __name__ == "__main__":
    main()
