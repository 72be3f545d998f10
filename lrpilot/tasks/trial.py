"""Tries a task once, so that a mistake in it ends in one message before any process starts."""

import dataclasses

import torch
from torch import nn

from lrpilot.errors import UserError
from lrpilot.tasks.own import Task
from lrpilot.tasks.tensors import TensorTask


def try_own_task(task: Task) -> None:
    model, second = task.new_model(0), task.new_model(1)
    with task.blaming("model()"):
        weights = {id(p) for p in model.parameters() if p.requires_grad}
        if weights & set(map(id, second.parameters())):
            raise UserError(
                "two calls share weights that learn. Build a new model each time, or return "
                "copy.deepcopy(model)."
            )
    optimizer = task.optimizer_for(model)
    with task.blaming("optimizer(groups)"):
        if not weights & {id(p) for group in optimizer.param_groups for p in group["params"]}:
            raise UserError("it holds other weights. Build it from the groups that it is given.")
    with task.randomness(0).active():
        loss = task.batch_loss(model, next(task.batches(0)))
        with task.blaming("loss(model, batch)"):
            if not loss.requires_grad:
                raise UserError("it has no gradient. Compute it from the model, and do not detach.")
            if not loss.isfinite():
                raise UserError(f"it is {loss.item()} before any training. Check the data for NaN.")
        task.backward(model, loss)
        with task.blaming("optimizer.step()"):
            optimizer.step()
        for part in ("val", "test"):
            one_batch = dataclasses.replace(task, val=[next(task.held_out(part))], test=None)
            one_batch.score(second, "val")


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
