"""Most of the family: a problem, a network, an optimizer, a length and a start."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from lrpilot.control.schedule import START_LEVEL, warmup_and_decay
from lrpilot.fast import accelerate
from lrpilot.tasks.examples import Examples, TaskData
from lrpilot.tasks.family import changes, networks, problems
from lrpilot.tasks.family.designs import Design, draw_design
from lrpilot.tasks.family.problems import VAL_SIZE, Problem, log_uniform, pick
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

SHORTEST, LONGEST = 50, 2400
_MOST_WORK = 1.2e10  # multiplications in a run's forward passes; about a second of a core
_ALL = slice(None)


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


def task_of(design: Design, data: TaskData, optimizer: OptimizerSpec, steps: int) -> TensorTask:
    name, size, stacks = f"{design.name} on {design.problem.name}", design.batch_size, design.stacks
    return TensorTask(name, design.build, data, optimizer, size, steps, stacks_well=stacks)


def task_data(
    rng: np.random.Generator, problem: Problem, device: Any, keep: slice = _ALL, noise: float = 0.0
) -> TaskData:
    y = problem.y[:-VAL_SIZE][keep].clone()
    if noise and not y.is_floating_point():
        wrong = torch.from_numpy(rng.random(y.shape) < noise)
        y[wrong] = torch.from_numpy(rng.integers(problem.outputs, size=int(wrong.sum())))
    val = Examples(problem.x[-VAL_SIZE:].to(device), problem.y[-VAL_SIZE:].to(device))
    train = Examples(problem.x[:-VAL_SIZE][keep].to(device), y.to(device))
    return TaskData(train, val, val, problem.outputs)  # a family task is never reported on


def fewer_examples(task: TensorTask, count: int) -> TensorTask:
    few = Examples(task.data.train.x[:count], task.data.train.y[:count])
    return dataclasses.replace(task, data=dataclasses.replace(task.data, train=few))


def affordable(task: TensorTask, runs: float = 1) -> TensorTask:
    """Shorter, and then with smaller batches, if it would cost as much as many other tasks."""
    model, work = task.new_model(0).eval(), [0]

    def count(layer: Any, inputs: Any, outputs: torch.Tensor) -> None:
        work[0] += outputs.numel() * layer.weight[0].numel()

    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(count)
    with torch.no_grad():
        model(task.data.train.x[:1])
    overhead = 2e6 * len(list(model.parameters())) * (0.4 if task.stacks_well else 1)
    size = task.batch_size
    while size > 16 and SHORTEST * work[0] * size > runs * _MOST_WORK:
        size //= 2
    steps = math.ceil(runs * _MOST_WORK / (work[0] * size + overhead))
    return dataclasses.replace(task, steps=max(SHORTEST, min(task.steps, steps)), batch_size=size)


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
            task.compute_gradients(model, batch)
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
    rng: np.random.Generator, task: TensorTask, problem: Problem, rate: float, noise: float
) -> TensorTask:
    """With little data a high rate has much to destroy; with new data it has much to change."""
    scarce, count = rng.random() < 0.5, len(task.data.train)
    examples = math.ceil(log_uniform(rng, 0.1, 1.0) * min(1500, count // 3))
    source = problem if rng.random() < (0.7 if scarce else 0.2) else problems.shifted(rng, problem)
    earlier = dataclasses.replace(
        task,
        data=task_data(rng, source, task.device, slice(examples if scarce else 0, None)),
        optimizer=OptimizerSpec(),
        steps=round(log_uniform(rng, 150, 600)),
    )
    build = pretrain(rng, affordable(earlier, runs=2), rate)
    task = dataclasses.replace(task, name=f"partly trained {task.name}", build=build, trained=True)
    if not scarce:
        return task
    passes = log_uniform(rng, 1, 8)
    return dataclasses.replace(
        task,
        data=task_data(rng, problem, task.device, slice(examples), noise / 3),
        steps=min(task.steps, max(SHORTEST, round(passes * examples / task.batch_size))),
    )


def fresh_or_trained(rng: np.random.Generator, device: torch.device) -> TensorTask:
    design, optimizer = draw_design(rng), draw_optimizer(rng)
    # Under normalisation the weights' scale moves the best rate without changing the function.
    scale = log_uniform(rng, 0.2, 5.0) if design.normalised else log_uniform(rng, 0.6, 2.5)
    head = pick(rng, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 0.3, 0.01)
    short = design.costly and rng.random() < 0.9
    steps = round(log_uniform(rng, SHORTEST, 400 if short else LONGEST))
    noise = pick(rng, 0.0, 0.0, 0.0, 0.0, 0.1, 0.3)
    fresh = rng.random() < 0.6
    cancelled = log_uniform(rng, 1, 5 if fresh else 30) * (rng.random() < (0.1 if fresh else 0.55))
    task = dataclasses.replace(
        task_of(design, task_data(rng, design.problem, device, noise=noise), optimizer, steps),
        build=functools.partial(_scaled, design.build, scale, head, cancelled),
        stacks_well=design.stacks or device.type == "cuda",
        # Large models want rates far nearer to the scheduler's start than these small ones do.
        start_level=START_LEVEL * log_uniform(rng, 0.5, 300 if optimizer.adaptive else 1000),
    )
    if fresh:
        return task
    rate = 6e-3 * min(scale, 1.0) * (log_uniform(rng, 1, 6) if design.normalised else 1)
    return _fine_tuning(rng, task, design.problem, rate, noise)


def draw_basic(rng: np.random.Generator, device: torch.device) -> TensorTask:
    task = fresh_or_trained(np.random.default_rng(int(rng.integers(2**31))), device)
    if task.trained:
        build = functools.partial(changes.with_heavy_tails, task.build, rng.uniform(0, 0.7))
        return dataclasses.replace(task, build=build)
    if rng.random() < 0.3:
        passes = log_uniform(rng, 3, 60)
        task = dataclasses.replace(task, steps=max(task.steps, round(log_uniform(rng, 100, 600))))
        return fewer_examples(task, max(150, round(task.steps * task.batch_size / passes)))
    return task
