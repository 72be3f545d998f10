"""Problems and networks in which a step reaches only a few rows of a table."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.tasks.family.designs import Design
from lrpilot.tasks.family.problems import Problem, log_uniform, normal, pick, sample_classes


def _zipf(rng: np.random.Generator, rows: int, *shape: int) -> Tensor:
    chances = np.arange(3.0, rows + 3) ** -rng.uniform(0.3, 1.1)
    return torch.from_numpy(rng.choice(rows, size=shape, p=chances / chances.sum()))


def _table(rows: int, width: int, std: float) -> nn.Embedding:
    return nn.Embedding.from_pretrained(std * torch.randn(rows, width), freeze=False)


class _Pooled(nn.Module):
    """Joins the rows of an example: their mean, or the product of a pair beside the pair."""

    def __init__(self, pair: bool) -> None:
        super().__init__()
        self.pair = pair

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, 0] * x[:, 1], x.flatten(1)], 1) if self.pair else x.mean(1)


def _network(rows: int, width: int, std: float, pair: bool, hidden: int, outputs: int) -> Any:
    size = width * (3 if pair else 1)
    middle = [nn.Linear(size, hidden), nn.ReLU()] if hidden else []
    head = nn.Linear(hidden or size, outputs)
    return nn.Sequential(_table(rows, width, std), _Pooled(pair), *middle, head)


def _design(
    rng: np.random.Generator, problem: Problem, rows: int, pair: bool, batch: int
) -> Design:
    sizes = (rows, pick(rng, 8, 16, 32), pick(rng, 0.02, 0.1, 0.1, 1.0), pair, pick(rng, 0, 32, 64))
    build = functools.partial(_network, *sizes, problem.outputs)
    return Design(f"table of {rows} rows", problem, build, batch, False, stacks=False)


def pairs(rng: np.random.Generator) -> Design:
    """Ratings or clicks of users on items."""
    users, items = (int(log_uniform(rng, 60, 800)) for _ in range(2))
    count, rank = int(log_uniform(rng, 6000, 60000)), int(rng.integers(2, 7))
    x = torch.stack([_zipf(rng, users, count), users + _zipf(rng, items, count)], 1)
    tastes, moods = normal(rng, users + items, rank)[x], normal(rng, users + items)[x]
    y = (tastes.prod(1).sum(1) / math.sqrt(rank) + 0.5 * moods.sum(1))[:, None]
    if rng.random() < 0.5:
        problem = Problem("clicks", x, sample_classes(rng, torch.cat([y, -y], 1)), 2)
    else:
        problem = Problem("ratings", x, y + rng.uniform(0.2, 0.8) * normal(rng, count, 1), 1)
    return _design(rng, problem, users + items, True, pick(rng, 32, 64, 128, 256, 512))


def bags(rng: np.random.Generator) -> Design:
    """Texts as bags of mostly rare words, each of which leans to some classes."""
    words, classes = int(log_uniform(rng, 300, 4000)), int(log_uniform(rng, 2, 12))
    x = _zipf(rng, words, int(log_uniform(rng, 2000, 30000)), pick(rng, 6, 12, 24))
    scores = normal(rng, words, classes)[x].sum(1) / math.sqrt(x.shape[1])
    problem = Problem("bags of words", x, sample_classes(rng, rng.uniform(2, 6) * scores), classes)
    return _design(rng, problem, words, False, pick(rng, 16, 32, 64, 128))


class _Factors(nn.Module):
    """Two tables and no layer. Both start near zero, where neither has much of a gradient."""

    def __init__(self, rows: int, width: int, stds: tuple[float, float], classes: bool) -> None:
        super().__init__()
        self.first, self.second = (_table(rows, width, std) for std in stds)
        self.classes = classes

    def forward(self, x: Tensor) -> Tensor:
        y = (self.first(x[:, 0]) * self.second(x[:, 1])).sum(1, keepdim=True)
        return torch.cat([y, -y], 1) / 2 if self.classes else y


def factors(rng: np.random.Generator) -> Design:
    """The same pairs, by a plain product of two rows."""
    design, std = pairs(rng), log_uniform(rng, 0.005, 0.1)
    rows, stds = int(design.problem.x.max()) + 1, (std, pick(rng, std, std, 0.0))
    build = functools.partial(
        _Factors, rows, pick(rng, 8, 16, 32), stds, design.problem.outputs > 1
    )
    return dataclasses.replace(design, name=f"table factors of {rows} rows", build=build)


class _FewRowsLearn(nn.Module):
    """The optimizer holds the whole table, but only the last rows keep what they learn."""

    kept: Tensor

    def __init__(self, table: Tensor, free: int, reader: nn.Module) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(table.clone(), freeze=False)
        self.register_buffer("kept", table[:-free].clone())
        self.reader, self.scale = reader.requires_grad_(False), 0.5 / float(table.std())

    def put_back(self) -> None:
        self.table.weight.data[: len(self.kept)] = self.kept

    def forward(self, x: Tensor) -> Tensor:
        self.put_back()
        return self.reader(self.scale * self.table(x).flatten(1))


def masked_rows(rng: np.random.Generator) -> Design:
    """A few new words for a frozen network."""
    rows, width, free = int(log_uniform(rng, 200, 3000)), pick(rng, 16, 32), pick(rng, 1, 2, 8)
    table = log_uniform(rng, 0.01, 1) * normal(rng, rows, width)
    matrices = normal(rng, 32, 3 * width) / math.sqrt(3 * width), normal(rng, 16, 32) / 3

    def build(table: Tensor = table) -> Any:
        reader = nn.Sequential(nn.Linear(3 * width, 32, False), nn.Tanh(), nn.Linear(32, 16, False))
        reader.load_state_dict({"0.weight": matrices[0], "2.weight": matrices[1]})
        return _FewRowsLearn(table, free, reader)

    truth = table.clone()
    truth[-free:] = rng.uniform(1, 4) * table.std() * normal(rng, free, width)
    x = torch.from_numpy(rng.integers([0, 0, rows - free], [rows - free] * 2 + [rows], (6000, 3)))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        teacher = build()
        y = teacher.reader(teacher.scale * truth[x].flatten(1))
    problem = Problem("new words", x, y + log_uniform(rng, 0.1, 0.6) * normal(rng, *y.shape), 16)
    return Design(f"{free} of {rows} rows", problem, build, pick(rng, 1, 4, 16), False)
