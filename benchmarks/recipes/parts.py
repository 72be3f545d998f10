"""What the recipes are put together from."""

import dataclasses
import functools
import os

import torch
from torch.utils._pytree import tree_map

from lrpilot import Task
from lrpilot.tasks.base import Score, evaluating
from lrpilot.tasks.examples import example_losses, resident_data

ADAM = functools.partial(torch.optim.Adam, fused=True)
ADAMW = functools.partial(torch.optim.AdamW, fused=True)
SGD = functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.9, fused=True)
TRAINER_ADAMW = functools.partial(ADAMW, lr=5e-5, weight_decay=0.0)  # Hugging Face's defaults


def cifar_name():
    return os.environ.get("CIFAR10", "cifar10")


def images(dataset, *counts):
    """The first training, validation and test examples, as (x, y) with x standardised."""
    data = resident_data(dataset, None, False, None, torch.device("cpu"))
    parts = zip((data.train, data.val, data.test), counts, strict=True)
    return [part.batch(torch.arange(min(count, len(part)))) for part, count in parts]


def dealt(columns, val, test):
    """Rows in a fixed random order, as training, validation and test parts."""
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    sizes = [len(order) - val - test, val, test]
    return [tuple(column[rows] for column in columns) for rows in order.split(sizes)]


class Classification(Task):
    """Batches are (x, classes), and a score has an accuracy."""

    def score(self, model, part):
        with evaluating(model):
            pairs = [(model(x), y) for x, y in self.held_out(part)]
        outputs, y = tree_map(lambda *parts: torch.cat(parts), *pairs)
        loss, hits = example_losses(outputs, y).mean(), outputs.argmax(-1) == y
        return Score(float(loss), float(hits.float().mean()), [outputs[:256]])


def supervised(model, batch):
    return example_losses(model(batch[0]), batch[1]).mean()


@dataclasses.dataclass
class Shuffled:
    """Whole batches in a new order at each pass, with a length, as a DataLoader has."""

    columns: tuple
    batch_size: int

    def __len__(self):
        return len(self.columns[0]) // self.batch_size

    def __iter__(self):
        for rows in torch.randperm(len(self.columns[0])).split(self.batch_size)[: len(self)]:
            yield tuple(column[rows] for column in self.columns)


def recipe(name, model, parts, optimizer, batch_size, steps, loss=supervised, kind=Task, **more):
    """`parts` are the columns of the training, validation and test data."""
    train, held_out = Shuffled(parts[0], batch_size), parts[1:]
    val, test = (list(zip(*(c.split(250) for c in part), strict=True)) for part in held_out)
    return kind(model, train, val, loss, optimizer, steps, test=test, name=name, **more)


classifier = functools.partial(recipe, kind=Classification)


def without_roles(task):
    """The same task for an optimizer whose groups say nothing of what their weights do."""
    if not isinstance(task, Task):
        return dataclasses.replace(task, roles=False)

    def optimizer(groups):
        made = task.optimizer(groups)
        for group in made.param_groups:
            del group["role"]
        return made

    return dataclasses.replace(task, optimizer=optimizer)
