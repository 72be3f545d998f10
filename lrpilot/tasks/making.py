"""From options to a task that is known to train."""

import dataclasses
import functools
import inspect
import math
import multiprocessing
from typing import Any

import torch

from lrpilot.errors import UserError
from lrpilot.tasks.architectures import find_builder
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.examples import resident_data
from lrpilot.tasks.options import TaskOptions
from lrpilot.tasks.own import Task
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask
from lrpilot.tasks.trial import try_classifier, try_own_task
from lrpilot.tasks.user_code import load_function, running_users_code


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
) -> Any:
    """The last two set the length, where neither the options nor the user's task do."""
    if options.task is None:
        return _classifier(options, device, decisions, steps_each)
    if len(options.tasks) > 1:
        raise UserError(
            f"--task names {', '.join(map(str, options.tasks))}, but this command does one run. "
            "Give one task."
        )
    task: Any = _users_task(options.task, device)
    task = dataclasses.replace(task, steps=options.steps) if options.steps else task
    if isinstance(task, Task) and multiprocessing.parent_process() is None:
        try_own_task(task)  # a worker's parent has tried it
    return task


def with_adamw_for_pilot(task: Any) -> BaseTask:
    """Pilot has no rate to set, so on its task the baselines get a stock AdamW, built at 1e-3."""
    if not task.traits.is_pilot:
        return task
    stock = OptimizerSpec("adamw", 0.01) if isinstance(task, TensorTask) else torch.optim.AdamW
    return dataclasses.replace(task, optimizer=stock)


def _users_task(source: Any, device: torch.device) -> BaseTask:
    """From `module:function`, from the function, or from the task itself."""
    name = source if isinstance(source, str) else getattr(source, "__name__", "your task")
    task = load_function(source) if isinstance(source, str) else source
    if callable(task):
        with running_users_code(name):
            task = task(device) if inspect.signature(task).parameters else task()
    if not isinstance(task, BaseTask):
        raise UserError(f"{name} must return a lrpilot.Task, not a {type(task).__name__}.")
    if isinstance(task, Task):
        return dataclasses.replace(task, name=task.name or name, place=device)
    return task


def _classifier(
    options: TaskOptions, device: torch.device, decisions: int, steps_each: int | str
) -> TensorTask:
    data_dir = None if options.data_dir is None else str(options.data_dir)
    data = resident_data(
        str(options.dataset),
        data_dir,
        options.download,
        options.val_size,
        device,
        options.label_column,
        options.encoding,
        options.columns,
        options.drop_columns,
    )
    if options.augment and len(data.input_shape) != 3:
        raise UserError(f"{options.dataset} holds no images to shift and flip. Leave out augment.")
    builder = find_builder(options.architecture, options.width)
    epoch = math.ceil(len(data.train) / options.batch_size)
    stackable = ("mlp", "lenet5") if device.type == "cuda" else ("mlp",)
    width = f" of width {options.width}" if options.width else ""
    task = TensorTask(
        name=f"{options.architecture}{width} on {options.dataset}",
        build=functools.partial(builder, data.input_shape, data.outputs),
        data=data,
        optimizer=OptimizerSpec(options.trainee_optimizer, options.weight_decay),
        batch_size=options.batch_size,
        steps=options.steps or decisions * (epoch if steps_each == "epoch" else int(steps_each)),
        augment=options.augment,
        stacks_well=options.architecture in stackable and options.trainee_optimizer != "pilot",
    )
    return dataclasses.replace(task, draws_randomness=try_classifier(task))
