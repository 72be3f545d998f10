"""Draws one task: a problem, a network, an optimizer, a length and a start."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from lrpilot.control.rules import START_LEVEL, warmup_and_decay
from lrpilot.family import networks, problems
from lrpilot.family.problems import VAL_SIZE, Problem, log_uniform
from lrpilot.trainees.examples import Examples, TaskData
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.task import OptimizerSpec, Task

SHORTEST, LONGEST = 50, 2400


@dataclasses.dataclass
class _Design:
    name: str
    problem: Problem
    build: Callable[[], nn.Sequential]
    batch_size: int
    normalised: bool
    costly: bool = True
    stacks_on_cpu: bool = True


def _pick(rng: np.random.Generator, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def _mlp(rng: np.random.Generator) -> _Design:
    images = functools.partial(problems.images, side=_pick(rng, 7, 10))
    problem = _pick(rng, images, images, problems.classification, problems.regression)(rng)
    width, depth = _pick(rng, 32, 48, 64, 64, 96, 128, 192, 256, 384), int(rng.integers(1, 7))
    depth = min(depth, 2 + 100_000 // width**2)
    norm = _pick(rng, "none", "none", "batch", "batch", "layer")
    activation, residual = _pick(rng, "relu", "relu", "relu", "gelu", "tanh"), rng.random() < 0.4
    sizes = (problem.x[0].numel(), problem.outputs, width, depth)
    build = functools.partial(networks.mlp, *sizes, norm, activation, residual)
    name = f"{'residual ' * residual}mlp {depth}x{width} ({norm} norm)"
    costly = width * width * (depth - 1) > 20_000
    return _Design(name, problem, build, _pick(rng, 16, 32, 32, 64, 128), norm != "none", costly)


def _convnet(rng: np.random.Generator) -> _Design:
    width, stages = _pick(rng, 8, 16, 16, 32), _pick(rng, 2, 3)
    norm, residual = rng.random() < 0.7, rng.random() < 0.5
    build = functools.partial(networks.convnet, 10, width, stages, norm, residual)
    name = f"{'residual ' * residual}convnet {stages}x{width} ({'batch' if norm else 'none'} norm)"
    return _Design(name, problems.images(rng, 8), build, _pick(rng, 16, 32, 32, 64), norm)


def _transformer(rng: np.random.Generator) -> _Design:
    length, width, depth = _pick(rng, 8, 16, 24), _pick(rng, 16, 32, 64, 96), _pick(rng, 1, 2, 2)
    problem, norm_first = problems.sequences(rng, length), rng.random() < 0.7
    sizes = (problem.outputs, length, width, depth)
    build = functools.partial(networks.transformer, *sizes, norm_first, _pick(rng, 0.02, 0.2, 1.0))
    return _Design(f"transformer {depth}x{width}", problem, build, _pick(rng, 4, 8, 16), False)


def _optimizer(rng: np.random.Generator) -> OptimizerSpec:
    name = _pick(rng, "adam", "adam", "adam", "adamw", "adamw", "sgd", "sgd")
    decay = {"adam": 0.0, "adamw": _pick(rng, 0.01, 0.1), "sgd": _pick(rng, 0.0, 1e-4, 5e-4)}[name]
    momentum = _pick(rng, *[0.9] * 7, 0.95, 0.8, 0.0 if name == "sgd" else 0.5)
    return OptimizerSpec(name, decay, momentum, _pick(rng, 0.999, 0.999, 0.99, 0.95))


def _scaled(
    build: Callable[[], nn.Sequential], body: float, head: float, bulk: float
) -> nn.Sequential:
    model = build()
    with torch.no_grad():
        for layer in list(model.modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.weight.mul_(head if layer is model[-1] else body)
                if bulk and layer is not model[-1]:
                    networks.add_bulk(layer, bulk)
    return model


def _data(
    rng: np.random.Generator, problem: Problem, keep: slice, noise: float, device: torch.device
) -> TaskData:
    y = problem.y[:-VAL_SIZE][keep].clone()
    if noise and not y.is_floating_point():
        wrong = torch.from_numpy(rng.random(y.shape) < noise)
        y[wrong] = torch.from_numpy(rng.integers(problem.outputs, size=int(wrong.sum())))
    val = Examples(problem.x[-VAL_SIZE:].to(device), problem.y[-VAL_SIZE:].to(device))
    train = Examples(problem.x[:-VAL_SIZE][keep].to(device), y.to(device))
    return TaskData(train, val, val, problem.outputs)  # a family task is never reported on


def _partly_trained(rng: np.random.Generator, task: Task, rate: float) -> Callable[[], nn.Module]:
    """Train a while, then keep the output layer or, as fine-tuning does, draw a new one."""
    trainee = Trainee(task, int(rng.integers(2**31)), precision="fp32")
    trainee.train([[rate * warmup_and_decay(step, task.steps) for step in range(task.steps)]])
    weights = trainee.state_dict()
    if rng.random() < 0.6:
        head = next(reversed(weights)).rpartition(".")[0] + "."
        weights = {name: value for name, value in weights.items() if not name.startswith(head)}

    def build() -> nn.Module:
        model = task.build()
        model.load_state_dict(weights, strict=False)
        return model

    return build


def draw_task(seed: int, device: torch.device) -> Task:
    rng = np.random.default_rng(seed)
    design = _pick(rng, *[_mlp] * 7, *[_convnet] * 2, *[_transformer] * 2)(rng)
    problem, optimizer = design.problem, _optimizer(rng)
    # Under normalisation the weights' scale moves the best rate without changing the function.
    scale = log_uniform(rng, 0.15, 5.0) if design.normalised else log_uniform(rng, 0.6, 2.5)
    head = _pick(rng, 1.0, 1.0, 1.0, 1.0, 2.0, 0.3, 0.01)
    short = design.costly and rng.random() < 0.85
    steps = round(log_uniform(rng, SHORTEST, 400 if short else LONGEST))
    noise = _pick(rng, 0.0, 0.0, 0.0, 0.1, 0.3)
    fresh = rng.random() < 0.75
    bulk = log_uniform(rng, 1, 5 if fresh else 30) * (rng.random() < (0.2 if fresh else 0.6))
    task = Task(
        name=f"{design.name} on {problem.name}",
        build=functools.partial(_scaled, design.build, scale, head, bulk),
        data=_data(rng, problem, slice(None), noise, device),
        optimizer=optimizer,
        batch_size=design.batch_size,
        steps=steps,
        stacks_well=design.stacks_on_cpu or device.type == "cuda",
        # Large models want rates far nearer to the scheduler's start than these small ones do.
        start_level=START_LEVEL * log_uniform(rng, 0.5, 300 if optimizer.adaptive else 1000),
    )
    if fresh:
        return task
    # Fine-tuning sees less data than pre-training did, so a high rate has something to destroy.
    examples = math.ceil(log_uniform(rng, 0.1, 1.0) * min(1500, len(task.data.train) // 3))
    earlier = dataclasses.replace(
        task,
        data=_data(rng, problem, slice(examples, None), 0.0, device),
        optimizer=OptimizerSpec(),
        steps=round(log_uniform(rng, 100, 600)),
    )
    passes = log_uniform(rng, 1, 8)
    return dataclasses.replace(
        task,
        name="partly trained " + task.name,
        build=_partly_trained(rng, earlier, 6e-3 * min(scale, 1.0)),
        data=_data(rng, problem, slice(examples), noise / 3, device),
        steps=min(steps, max(SHORTEST, round(passes * examples / task.batch_size))),
    )
