"""Draws a task of the family: one of three kinds, and what everyday recipes add to it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from lrpilot.control.schedule import START_LEVEL
from lrpilot.tasks.base import VALIDATIONS
from lrpilot.tasks.examples import Examples
from lrpilot.tasks.family import changes, designs, pretrained, problems, tables, unusual
from lrpilot.tasks.family.basic import (
    SHORTEST,
    affordable,
    draw_basic,
    draw_optimizer,
    fewer_examples,
    pretrain,
    task_data,
    task_of,
)
from lrpilot.tasks.family.designs import Design
from lrpilot.tasks.family.problems import log_uniform, pick
from lrpilot.tasks.family.recipe import OPTIMIZERS, Recipe
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

PRETRAINED_EVERY, OTHER_UNITS_EVERY, UNCENTRED_EVERY = 5, 15, 7  # seeds
TINY_BATCH_EVERY, SCARCE_EVERY, LONG_EVERY = 6, 11, 23
UNUSUAL_EVERY, HOVERING_EVERY, TOY_EVERY = 9, 17, 43
_LONGEST_WITH_PILOT = 600  # steps, of all but the long runs. Here one costs three of Adam
_LONG_RUNS = (2500, 10_000)
_CPU = torch.device("cpu")


def _recipe(task: TensorTask, **changed: Any) -> Recipe:
    own = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    own.update(stacks_well=False, **changed)
    return Recipe(**own)


def _from_design(rng: np.random.Generator, design: Design, device: torch.device) -> TensorTask:
    optimizer, steps = draw_optimizer(rng), round(log_uniform(rng, 100, 900))
    task = task_of(design, task_data(rng, design.problem, device), optimizer, steps)
    return dataclasses.replace(task, start_level=START_LEVEL * log_uniform(rng, 0.5, 30))


def _uncentred(task: TensorTask) -> TensorTask:
    """Inputs from 0 to 1, as pixels over 255 are. Their mean makes one direction very sharp."""
    x = task.data.train.x
    if not x.is_floating_point() or task.trained:
        return task
    low, high = x[:64].flatten().quantile(x.new_tensor([0.01, 0.99]))
    train, val = (
        Examples((p.x - low) / (high - low), p.y) for p in (task.data.train, task.data.val)
    )
    data = dataclasses.replace(task.data, train=train, val=val, test=val)
    return dataclasses.replace(task, data=data, name=f"{task.name}, uncentred")


def _table(rng: np.random.Generator, device: torch.device) -> TensorTask:
    kind = pick(rng, tables.pairs, tables.factors, tables.bags, tables.bags, tables.masked_rows)
    task = _recipe(_from_design(rng, kind(rng), device))
    if kind is not tables.masked_rows and rng.random() < 0.25:
        level = OPTIMIZERS["adagrad"][1]
        return _recipe(task, other_optimizer="adagrad", usual_level=level)
    if kind is tables.masked_rows or rng.random() < 0.6:
        return dataclasses.replace(task, optimizer=OptimizerSpec())
    return task


def _generative(rng: np.random.Generator, device: torch.device) -> TensorTask:
    """From scratch, or trained to the end and then moved on to slightly different data."""
    denoises = rng.random() < 0.55
    source, target = problems.denoising(rng) if denoises else problems.drifting(rng)
    design = designs.mlp_for(rng, target, pick(rng, 64, 96, 128), pick(rng, 2, 3, 4))
    task = _from_design(rng, design, device)
    if rng.random() < 0.4:
        return task
    earlier = dataclasses.replace(
        task,
        data=task_data(rng, source, device),
        optimizer=OptimizerSpec(),
        batch_size=64,
        steps=round(log_uniform(rng, 500, 1500)),
    )
    task = dataclasses.replace(
        task,
        name=f"well trained {task.name}",
        build=pretrain(rng, earlier, 5e-3, new_head=0.0 if denoises else 0.3),
        batch_size=pick(rng, 1, 2, 4, 8, 16, 32),
        start_level=START_LEVEL,
        trained=True,
    )
    return fewer_examples(task, round(log_uniform(rng, 200, 50_000)))


def _unusual(rng: np.random.Generator, device: torch.device) -> TensorTask:
    task = _recipe(_from_design(rng, pick(rng, unusual.sines, unusual.constants)(rng), device))
    return dataclasses.replace(task, optimizer=OptimizerSpec(), steps=min(task.steps, 500))


def _toy(rng: np.random.Generator, device: torch.device) -> TensorTask:
    task = _from_design(rng, unusual.toy(rng), device)
    optimizer = pick(rng, task.optimizer, task.optimizer, OptimizerSpec("sgd", momentum=0.0))
    steps = round(log_uniform(rng, SHORTEST, 250))
    return _recipe(task, optimizer=optimizer, steps=steps, start_level=START_LEVEL)


def _long(rng: np.random.Generator, device: torch.device) -> TensorTask:
    problem = pick(rng, problems.classification, problems.regression, _thumbnails)(rng)
    design = designs.mlp_for(rng, problem, pick(rng, 24, 48, 64), pick(rng, 1, 2))
    task, steps = _from_design(rng, design, device), round(log_uniform(rng, *_LONG_RUNS))
    return dataclasses.replace(task, steps=steps, batch_size=pick(rng, 2, 4, 8, 16, 32))


def _thumbnails(rng: np.random.Generator) -> problems.Problem:
    return problems.images(rng, 7)


def _other_batch(rng: np.random.Generator, task: TensorTask, tiny: bool = False) -> TensorTask:
    normalises = any(isinstance(layer, _BatchNorm) for layer in task.new_model(0).modules())
    size = pick(rng, *[256, 512, 1024] * (not tiny), *([4] if normalises else [1, 2, 4]))
    return dataclasses.replace(task, batch_size=min(size, len(task.data.train)))


def _trimmings(rng: np.random.Generator, task: TensorTask) -> dict[str, Any]:
    drawn: dict[str, Any] = {}
    build = task.build
    if task.trained and rng.random() < 0.4:
        adapted = functools.partial(changes.with_adapters, build, pick(rng, 2, 4, 8), 2.0)
        build = pick(rng, adapted, adapted, functools.partial(changes.head_only, build))
    if rng.random() < 0.25:
        build = functools.partial(changes.with_dropout, build, pick(rng, 0.1, 0.1, 0.2, 0.4))
    if build is not task.build:
        drawn["build"] = build
    if rng.random() < 0.25:
        drawn["clip"] = pick(rng, 0.25, 1.0, 1.0, 1.0, 5.0)
    if rng.random() < 0.06:
        drawn["smoothing"] = 0.1
    if rng.random() < 0.06:  # summed, not averaged; or one small term among others
        drawn["loss_scale"] = pick(rng, task.batch_size, log_uniform(rng, 0.01, 1000))
    if rng.random() < 0.03:
        drawn["ramp"] = round(task.steps * rng.uniform(0.05, 0.3))
    if rng.random() < 0.22:
        name = pick(rng, *OPTIMIZERS)
        flat = max(p.dim() for p in task.new_model(0).parameters()) == 2
        if name != "muon" or flat:
            drawn |= {"other_optimizer": name, "usual_level": OPTIMIZERS[name][1]}
            drawn["start_level"] = START_LEVEL * log_uniform(rng, 0.5, 30)
    return drawn


def _real(rng: np.random.Generator, seed: int, device: torch.device) -> TensorTask:
    design = pretrained.draw_pretrained(rng)
    task, build, level = _from_design(rng, design, device), design.build, design.usual_level
    if design.adaptable and rng.random() < 0.35:
        rank, names = pick(rng, 4, 8, 16), design.adaptable
        build = functools.partial(changes.with_adapters, build, rank, 2.0, names, design.new_head)
        task, level = dataclasses.replace(task, name=f"adapters on {task.name}"), 3e-3
    elif seed % OTHER_UNITS_EVERY == 0:
        build = functools.partial(changes.in_other_units, build, seed)
        task = dataclasses.replace(task, name=f"{task.name}, in other units")
    steps = round(log_uniform(rng, SHORTEST, 70 if design.costly else 240))
    task = fewer_examples(task, math.ceil(steps * task.batch_size / log_uniform(rng, 0.5, 5)))
    held_out = 256 if design.new_head else 64  # a text has a loss for each word
    val = Examples(task.data.val.x[:held_out], task.data.val.y[:held_out])
    return _recipe(
        task,
        build=build,
        data=dataclasses.replace(task.data, val=val, test=val),
        optimizer=OptimizerSpec("adamw", 0.01),
        steps=steps,
        clip=pick(rng, 1.0, 1.0, None),
        start_level=START_LEVEL * log_uniform(rng, 0.3, 2),
        usual_level=level,
        trained=True,
    )


def with_pilot(task: TensorTask) -> TensorTask:
    changed: dict[str, Any] = {"other_optimizer": None} if isinstance(task, Recipe) else {}
    if getattr(task, "other_optimizer", None):
        changed["usual_level"] = None
    # Decay would wear down the noise that such layers take to be there for good.
    cancels = any(hasattr(layer, "cancelled") for layer in task.new_model(0).modules())
    return _recipe(
        task,
        optimizer=OptimizerSpec("pilot"),
        steps=task.steps if task.steps >= _LONG_RUNS[0] else min(task.steps, _LONGEST_WITH_PILOT),
        roles=True,
        tells_passes=task.tells_passes and not cancels,
        **changed,
    )


def is_toy(seed: int) -> bool:
    return seed % TOY_EVERY == 0 and bool(seed % PRETRAINED_EVERY and seed % LONG_EVERY)


def _kind(seed: int, chance: float) -> Callable[..., TensorTask]:
    usual = draw_basic if chance < 0.73 else _table if chance < 0.84 else _generative
    return _toy if seed % TOY_EVERY == 0 else _unusual if seed % UNUSUAL_EVERY == 0 else usual


def draw_task(seed: int, device: torch.device = _CPU, download: bool = False) -> TensorTask:
    """With `download`, one seed in PRETRAINED_EVERY fine-tunes a real pretrained network."""
    rng = np.random.default_rng([seed, 2])
    habits = {"roles": bool(rng.random() < 0.5), "validations": VALIDATIONS * (rng.random() < 0.25)}
    habits["tells_passes"] = bool(np.random.default_rng([seed, 4]).random() < 0.7)
    if download and seed % PRETRAINED_EVERY == 0:
        return dataclasses.replace(_real(rng, seed, device), **habits)  # type: ignore[arg-type]
    if seed % LONG_EVERY == 0:
        return dataclasses.replace(_long(rng, device), **habits)  # type: ignore[arg-type]
    task = _kind(seed, rng.random())(rng, device)
    if seed % UNCENTRED_EVERY == 0:
        task = _uncentred(task)
    if rng.random() < 0.12:
        task = _other_batch(rng, task)
    if seed % TINY_BATCH_EVERY == TINY_BATCH_EVERY - 1:
        task = _other_batch(rng, task, tiny=True)
    if seed % SCARCE_EVERY == 0:
        task = fewer_examples(task, max(task.batch_size, round(log_uniform(rng, 40, 1000))))
    hovers = {"hover": 10.0 ** -(1 + seed % 3)} if seed % HOVERING_EVERY == 0 else {}
    if drawn := _trimmings(rng, task) | hovers:
        task = _recipe(task, **drawn)
    return dataclasses.replace(affordable(task), **habits)  # type: ignore[arg-type]
