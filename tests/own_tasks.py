"""Tasks as users write them, for `--task own_tasks:NAME`."""

import dataclasses
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import lrpilot


def points(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3]


def network():
    hidden = nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 16)
    return nn.Sequential(*hidden, nn.Tanh(), nn.Linear(16, 1))


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def regression(device):
    shuffling = {"shuffle": True, "generator": torch.Generator()}
    return lrpilot.Task(
        model=network,
        train=DataLoader(TensorDataset(*points(200, 0)), 16, **shuffling),
        val=DataLoader(TensorDataset(*points(100, 1)), 64),
        loss=mse,
        optimizer=lambda groups: torch.optim.AdamW(groups, 2e-3),
        steps=30,
        clip=1.0,
    )


def changed(**parts):
    return dataclasses.replace(regression("cpu"), **parts)


def nesterov():
    options = {"momentum": 0.8, "nesterov": True, "foreach": True}
    return changed(optimizer=lambda groups: torch.optim.SGD(groups, 0.01, **options))


def piloted():
    return changed(optimizer=lrpilot.Pilot, roles={"4.weight": "output"})


def overruled():
    return changed(roles={"4.weight": "output"}, example=torch.ones(2, 8))


def negative():
    return changed(loss=lambda model, batch: mse(model, batch) - 5)


def stalls():
    def batches():
        yield from [points(8, 0)] * 20
        time.sleep(1000)

    return changed(train=batches)


def with_workers(device):
    class Jittered(Dataset):
        """Local, and so not picklable. It draws from all three global generators."""

        x, y = points(64, 0)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, i):
            jitter = random.random() + np.random.rand() + torch.rand(())
            return {"x": self.x[i] + 0.1 * jitter, "y": self.y[i], "name": str(i)}

    return changed(
        train=DataLoader(Jittered(), 16, shuffle=True, num_workers=1, persistent_workers=True),
        val=DataLoader(Jittered(), 64),
        loss=lambda model, batch: F.mse_loss(model(batch["x"]), batch["y"]),
    )


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from [points(8, random.randrange(10**9))] * 10


def streams(device):
    return changed(train=DataLoader(Endless(), None), val=Endless().__iter__)


def hugging_face(device):
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    rows = ((torch.arange(16)[:, None] + torch.arange(8)) % 16).split(4)
    batches = [BatchEncoding({"input_ids": row, "labels": row}) for row in rows]
    return changed(
        model=lambda: GPT2LMHeadModel(config).eval(),  # as from_pretrained returns it
        train=batches,
        val=batches,
        loss=lambda model, batch: model(**batch).loss,
    )


class Broken(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * torch.nan


def always_nan(shape, classes):
    return Broken(784, classes)
