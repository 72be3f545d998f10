"""Draws one task: a problem, a network, an optimizer, a length and a start."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from lrpilot.control.rules import START_LEVEL, warmup_and_decay
from lrpilot.fast import accelerate
from lrpilot.tasks.examples import Examples, TaskData
from lrpilot.tasks.family import networks, problems
from lrpilot.tasks.family.designs import draw_design
from lrpilot.tasks.family.problems import VAL_SIZE, Problem, log_uniform, pick
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

SHORTEST, LONGEST = 50, 2400
Shorten = Callable[[TensorTask], TensorTask]


def draw_optimizer(rng: np.random.Generator) -> OptimizerSpec:
    name = pick(rng, "adam", "adam", "adam", "adamw", "adamw", "sgd", "sgd")
    decay = {"adam": 0.0, "adamw": pick(rng, 0.01, 0.1), "sgd": pick(rng, 0.0, 1e-4, 5e-4)}[name]
    momentum = pick(rng, *[0.9] * 7, 0.95, 0.8, 0.0 if name == "sgd" else 0.5)
    return OptimizerSpec(name, decay, momentum, pick(rng, 0.999, 0.999, 0.99, 0.95))


def _scaled(
    build: Callable[[], nn.Sequential], body: float, head: float, cancelled: float
) -> nn.Sequential:
    model = build()
    with torch.no_grad():
        for layer in list(model.modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.weight.mul_(head if layer is model[-1] else body)
                if cancelled and layer is not model[-1]:
                    networks.add_cancelled_noise(layer, cancelled)
    return model


def task_data(
    rng: np.random.Generator, problem: Problem, keep: slice, noise: float, device: torch.device
) -> TaskData:
    y = problem.y[:-VAL_SIZE][keep].clone()
    if noise and not y.is_floating_point():
        wrong = torch.from_numpy(rng.random(y.shape) < noise)
        y[wrong] = torch.from_numpy(rng.integers(problem.outputs, size=int(wrong.sum())))
    val = Examples(problem.x[-VAL_SIZE:].to(device), problem.y[-VAL_SIZE:].to(device))
    train = Examples(problem.x[:-VAL_SIZE][keep].to(device), y.to(device))
    return TaskData(train, val, val, problem.outputs)  # a family task is never reported on


def pretrain(
    rng: np.random.Generator, task: TensorTask, rate: float, new_head: float = 0.6
) -> Callable[[], nn.Module]:
    """Train a while, then keep the output layer or, as fine-tuning does, draw a new one."""
    seed = int(rng.integers(2**31))
    example = task.data.train.batch(torch.arange(2, device=task.device))[0]
    model = accelerate(task.new_model(seed), example, weight_decay=False)
    optimizer = task.new_optimizer([{"params": model.parameters()}])
    with torch.enable_grad():
        for step, batch in zip(range(task.steps), task.batches(seed), strict=False):
            optimizer.param_groups[0]["lr"] = rate * warmup_and_decay(step, task.steps)
            optimizer.zero_grad()
            task.batch_loss(model, batch).backward()
            optimizer.step()
    weights = model.state_dict()
    if rng.random() < new_head:
        head = next(reversed(weights)).rpartition(".")[0] + "."
        weights = {name: value for name, value in weights.items() if not name.startswith(head)}

    def build() -> nn.Module:
        model = task.build()
        model.load_state_dict(weights, strict=False)
        return model

    return build


def _fine_tuning(
    rng: np.random.Generator,
    task: TensorTask,
    problem: Problem,
    rate: float,
    noise: float,
    shorten: Shorten,
) -> TensorTask:
    """With little data a high rate has much to destroy; with new data it has much to change."""
    scarce, count = rng.random() < 0.5, len(task.data.train)
    examples = math.ceil(log_uniform(rng, 0.1, 1.0) * min(1500, count // 3))
    source = problem if rng.random() < (0.7 if scarce else 0.2) else problems.shifted(rng, problem)
    earlier = dataclasses.replace(
        task,
        data=task_data(rng, source, slice(examples if scarce else 0, None), 0.0, task.device),
        optimizer=OptimizerSpec(),
        steps=round(log_uniform(rng, 150, 600)),
    )
    name = f"partly trained {task.name}"
    task = dataclasses.replace(task, name=name, build=pretrain(rng, shorten(earlier), rate))
    if not scarce:
        return task
    passes = log_uniform(rng, 1, 8)
    return dataclasses.replace(
        task,
        data=task_data(rng, problem, slice(examples), noise / 3, task.device),
        steps=min(task.steps, max(SHORTEST, round(passes * examples / task.batch_size))),
    )


def draw_task(seed: int, device: torch.device, shorten: Shorten = lambda task: task) -> TensorTask:
    """`shorten` is applied to the training that comes before a fine-tuning."""
    rng = np.random.default_rng(seed)
    design, optimizer = draw_design(rng), draw_optimizer(rng)
    # Under normalisation the weights' scale moves the best rate without changing the function.
    scale = log_uniform(rng, 0.2, 5.0) if design.normalised else log_uniform(rng, 0.6, 2.5)
    head = pick(rng, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 0.3, 0.01)
    short = design.costly and rng.random() < 0.9
    steps = round(log_uniform(rng, SHORTEST, 400 if short else LONGEST))
    noise = pick(rng, 0.0, 0.0, 0.0, 0.0, 0.1, 0.3)
    fresh = rng.random() < 0.6
    cancelled = log_uniform(rng, 1, 5 if fresh else 30) * (rng.random() < (0.1 if fresh else 0.55))
    task = TensorTask(
        name=f"{design.name} on {design.problem.name}",
        build=functools.partial(_scaled, design.build, scale, head, cancelled),
        data=task_data(rng, design.problem, slice(None), noise, device),
        optimizer=optimizer,
        batch_size=design.batch_size,
        steps=steps,
        stacks_well=design.stacks_on_cpu or device.type == "cuda",
        # Large models want rates far nearer to the scheduler's start than these small ones do.
        start_level=START_LEVEL * log_uniform(rng, 0.5, 300 if optimizer.adaptive else 1000),
    )
    if fresh:
        return task
    rate = 6e-3 * min(scale, 1.0) * (log_uniform(rng, 1, 6) if design.normalised else 1)
    return _fine_tuning(rng, task, design.problem, rate, noise, shorten)
