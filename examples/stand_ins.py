"""Train a controller on narrow, short stand-ins, and judge it on the run that you really want.

python examples/stand_ins.py
lrpilot train --task examples/stand_ins.py:narrow examples/stand_ins.py:wider \\
    --steps-range 50 100 --target examples/stand_ins.py:real
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrpilot
from lrpilot.data import load_splits


def sized(width, steps):
    data = load_splits("fashion-mini")
    train, val = (
        TensorDataset(torch.tensor(part.x).flatten(1) / 255, torch.tensor(part.y))
        for part in (data.train, data.val)
    )
    return lrpilot.Task(
        model=lambda: nn.Sequential(
            *(nn.Linear(784, width), nn.LayerNorm(width), nn.ReLU()),
            *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)),
        ),
        train=DataLoader(train, batch_size=32, shuffle=True),
        val=[val[:]],
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda groups: torch.optim.AdamW(groups),
        steps=steps,
    )


def narrow():
    return sized(32, steps=100)


def wider():
    return sized(64, steps=100)


def real():
    return sized(512, steps=400)


if __name__ == "__main__":
    result = lrpilot.fit([narrow, wider], target=real, steps_range=(50, 100))
    print(result)
