"""One run in a plain PyTorch loop: the reference that methods and fast paths are judged by."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.tasks.base import BaseTask


def _nothing(_: Any) -> None:
    pass


@dataclass
class Method:
    """An optimizer, and what goes with its steps."""

    optimizer: Optimizer
    after_step: Callable[[Tensor], None] = _nothing  # is given the batch's loss
    before_step: Callable[[Tensor], None] = _nothing  # likewise, once the gradients are there
    observe_validation: Callable[[float], None] | None = None
    finish: Callable[[Iterator[Any]], None] = _nothing  # is given further training batches
    scheduler: Any = None  # for the caller to read afterwards


class Run(NamedTuple):
    model: nn.Module
    method: Method
    losses: list[float]  # of each step
    rates: list[float]


def _rate(optimizer: Optimizer) -> float:
    """Of groups that differ, the one in the middle stands for all."""
    groups = sorted(optimizer.param_groups, key=lambda group: group["lr"])
    group = groups[len(groups) // 2]
    # Schedule-Free and Prodigy keep the rate that they used under names of their own.
    return float(group.get("scheduled_lr", group["lr"]) * group.get("d", 1.0))


def train(
    task: BaseTask, seed: int, make_method: Callable[[nn.Module], Method], validations: int = 0
) -> Run:
    """A method that listens is told the validation loss `validations` times, evenly spaced."""
    model = task.new_model(seed)
    method, batches, rates = make_method(model), task.batches(seed), []
    losses = torch.empty(task.steps, device=task.device)
    with task.randomness(seed + 1).active():
        for step, batch in enumerate(itertools.islice(batches, task.steps)):
            loss = task.batch_loss(model, batch)
            model.zero_grad()
            task.backward(model, loss)
            method.before_step(loss)
            method.optimizer.step()
            rates.append(_rate(method.optimizer))
            due = step * validations // task.steps < (step + 1) * validations // task.steps
            if due and method.observe_validation:
                method.observe_validation(task.score(model, "val").loss)
            method.after_step(loss)
            losses[step] = loss.detach()
        method.finish(batches)
    return Run(model, method, losses.tolist(), rates)
