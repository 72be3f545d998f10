"""From options to a task that is known to train."""

import functools
import math

import torch
from torch import nn

from lrpilot.envs.options import TaskOptions
from lrpilot.errors import UserError
from lrpilot.trainees.architectures import find_builder
from lrpilot.trainees.examples import resident_data
from lrpilot.trainees.task import OptimizerSpec, PrivateRandomness, Task


def find_device(name: str | int | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"There is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def make_task(
    options: TaskOptions, device: torch.device, decisions: int, steps_each: int | str
) -> Task:
    data_dir = None if options.data_dir is None else str(options.data_dir)
    data = resident_data(str(options.dataset), data_dir, options.download, options.val_size, device)
    if options.augment and len(data.input_shape) != 3:
        raise UserError(f"{options.dataset} holds no images to shift and flip. Leave out augment.")
    builder = find_builder(options.architecture)
    epoch = math.ceil(len(data.train) / options.batch_size)
    stackable = ("mlp", "lenet5") if device.type == "cuda" else ("mlp",)
    task = Task(
        name=f"{options.architecture} on {options.dataset}",
        build=functools.partial(builder, data.input_shape, data.outputs),
        data=data,
        optimizer=OptimizerSpec(options.trainee_optimizer, options.weight_decay),
        batch_size=options.batch_size,
        steps=decisions * (epoch if steps_each == "epoch" else int(steps_each)),
        augment=options.augment,
        stacks_well=options.architecture in stackable,
    )
    _try_out(task)
    return task


def _try_out(task: Task) -> None:
    shape, classes = task.data.input_shape, task.data.outputs
    x, _ = task.data.train.batch(torch.arange(min(2, task.batch_size), device=task.device))
    try:
        model = task.new_model(0)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
        with torch.no_grad(), PrivateRandomness(task.device, 0).active():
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
