"""Train a controller on a task of your own, then let it drive your own loop.

lrpilot train --task examples/own_task.py:task --max-episodes 100
python examples/own_task.py trained_models/LRPilot-v0.best.dat
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrpilot
from lrpilot.data import load_splits

STEPS = 100


def build():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 3 * 3, 10)),
    )


def loaders():
    data = load_splits("fashion-mini")
    train, val = (
        TensorDataset(torch.tensor(part.x) / 255, torch.tensor(part.y))
        for part in (data.train, data.val)
    )
    return DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=250)


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def optimizer_of(groups):
    return torch.optim.AdamW(groups, weight_decay=0.05)


def task(device):
    train, val = loaders()
    return lrpilot.Task(
        model=build, train=train, val=val, loss=loss, optimizer=optimizer_of, steps=STEPS, clip=1.0
    )


def main(checkpoint=None):
    (train, val), model = loaders(), build()
    optimizer = optimizer_of(lrpilot.param_groups(model))
    scheduler = lrpilot.PilotLR(optimizer, total_steps=STEPS, checkpoint=checkpoint)
    for batch in itertools.islice(train, STEPS):
        value = loss(model, batch)
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step(value)
    with torch.no_grad():
        final = torch.stack([loss(model.eval(), batch) for batch in val]).mean()
    print(f"validation loss {final:.4f}")
    return scheduler


if __name__ == "__main__":
    torch.manual_seed(0)
    main(*sys.argv[1:])
