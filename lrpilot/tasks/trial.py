"""Tries a task once, so that a mistake in it ends in one message and not in a worker's crash."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.tasks.base import evaluating
from lrpilot.tasks.own import Task
from lrpilot.tasks.tensors import TensorTask
from lrpilot.tasks.user_code import is_users_file
from lrpilot.watch.roles import param_groups


@contextlib.contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Names the last line of the user's own code that the error went through."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}") from error
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        raise UserError(f"{what} fails{where}: {type(error).__name__}: {error}") from error


def _check_loss(loss: object) -> torch.Tensor:
    if not torch.is_tensor(loss):
        cure = "Return its `.loss`." if hasattr(loss, "loss") else "Return the loss as a tensor."
        raise UserError(f"it returned a {type(loss).__name__}. {cure}")
    if loss.numel() != 1:
        raise UserError(f"it returned a tensor of shape {tuple(loss.shape)}. Return its mean.")
    return loss


def try_own_task(task: Task) -> None:
    with blamed_on(f"{task.name}: model()"):
        model, second = task.new_model(0), task.new_model(1)
        groups = param_groups(model)
        weights = {id(p) for group in groups for p in group["params"]}
        if weights & set(map(id, second.parameters())):
            raise UserError(
                "two calls share weights that learn. Build a new model each time, or return "
                "copy.deepcopy(model)."
            )
    with blamed_on(f"{task.name}: optimizer(groups)"):
        optimizer = task.new_optimizer(groups)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"it returned {type(optimizer).__name__}. Return the optimizer alone.")
        if not weights & {id(p) for group in optimizer.param_groups for p in group["params"]}:
            raise UserError("it holds other weights. Build it from the groups that it is given.")
    with task.randomness(0).active():
        with blamed_on(f"{task.name}: train"):
            batch = next(task.batches(0))
        with blamed_on(f"{task.name}: loss(model, batch)"):
            loss = _check_loss(task.batch_loss(model, batch))
            if not loss.requires_grad:
                raise UserError("it has no gradient. Compute it from the model, and do not detach.")
            if not loss.isfinite():
                raise UserError(f"it is {loss.item()} before any training. Check the data for NaN.")
            task.backward(model, loss)
        with blamed_on(f"{task.name}: optimizer.step()"):
            optimizer.step()
        for part in ("val", "test"):
            with blamed_on(f"{task.name}: {part}"), evaluating(model):
                _check_loss(task.batch_loss(model, next(task.held_out(part))))


def try_classifier(task: TensorTask) -> bool:
    """Returns whether the model draws random numbers while it trains."""
    shape, classes = task.data.input_shape, task.data.outputs
    x, _ = task.data.train.batch(torch.arange(min(2, task.batch_size), device=task.device))
    used = task.randomness(0)
    try:
        model = task.new_model(0)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
        with torch.no_grad(), used.active():
            got = tuple(model(x).shape)
    except Exception as error:
        cure = (
            "Batch normalisation needs a batch size of 2 or more."
            if "more than 1 value" in str(error)
            else "Choose an architecture that fits the data; mlp fits any."
        )
        raise UserError(
            f"{task.name} fails on inputs of shape {shape}: {type(error).__name__}: {error}. {cure}"
        ) from error
    if got != (len(x), classes) or not any(p.requires_grad for p in model.parameters()):
        raise UserError(
            f"{task.name} must have weights to train and return logits of shape "
            f"{(len(x), classes)}; it returned {got}."
        )
    return not all(map(torch.equal, used.states, task.randomness(0).states))
