"""The family's kinds of task: each draws a network, a problem that fits it and a batch size."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpilot.tasks.family import networks, problems
from lrpilot.tasks.family.problems import Problem, pick


@dataclass
class Design:
    name: str
    problem: Problem
    build: Callable[[], Any]
    batch_size: int
    normalised: bool
    costly: bool = True  # so its runs are mostly short
    stacks: bool = True  # whether a stack is faster than a loop, even on the CPU


def _flat_problem(rng: np.random.Generator) -> Problem:
    images = functools.partial(problems.images, side=pick(rng, 7, 10, 14))
    return pick(rng, images, images, problems.classification, problems.regression)(rng)


def _mlp_design(
    rng: np.random.Generator,
    width: int,
    depth: int,
    norm: str,
    batch_size: int,
    problem: Problem | None = None,
) -> Design:
    problem = problem or _flat_problem(rng)
    activation, residual = pick(rng, "relu", "relu", "relu", "gelu", "tanh"), rng.random() < 0.4
    sizes = (problem.x[0].numel(), problem.outputs, width, depth)
    build = functools.partial(networks.mlp, *sizes, norm, activation, residual)
    name = f"{'residual ' * residual}mlp {depth}x{width} ({norm} norm)"
    costly = width * width * (depth - 1) > 20_000 or batch_size > 128
    stacks = width * width * (depth - 1) < 400_000
    return Design(name, problem, build, batch_size, norm != "none", costly, stacks)


def mlp(rng: np.random.Generator) -> Design:
    width = pick(rng, 32, 48, 64, 64, 96, 128, 192, 256, 384)
    depth = min(int(rng.integers(1, 7)), 2 + 100_000 // width**2)
    norm = pick(rng, "none", "none", "none", "batch", "batch", "layer")
    return _mlp_design(rng, width, depth, norm, pick(rng, 8, 16, 32, 32, 32, 64, 64, 128, 256))


def mlp_for(rng: np.random.Generator, problem: Problem, width: int, depth: int) -> Design:
    norm, batch_size = pick(rng, "none", "none", "layer"), pick(rng, 16, 32, 64, 128)
    return _mlp_design(rng, width, depth, norm, batch_size, problem)


def large_mlp(rng: np.random.Generator) -> Design:
    width = pick(rng, 64, 96, 128, 192, 256, 512, 768)
    depth = min(int(rng.integers(7, 17)), 2 + 600_000 // width**2)
    norm = pick(rng, "batch", "batch", "layer" if depth > 6 else "none")
    return _mlp_design(rng, width, depth, norm, pick(rng, 16, 32, 32, 64))


def convnet(rng: np.random.Generator) -> Design:
    width, stages = pick(rng, 8, 16, 16, 32), pick(rng, 2, 3)
    norm, residual = rng.random() < 0.5, rng.random() < 0.5
    build = functools.partial(networks.convnet, 10, width, stages, norm, residual)
    name = f"{'residual ' * residual}convnet {stages}x{width} ({'batch' if norm else 'none'} norm)"
    return Design(name, problems.images(rng, 8), build, pick(rng, 16, 32, 32, 64), norm)


def deep_convnet(rng: np.random.Generator) -> Design:
    kind = pick(rng, "plain", "residual", "residual", "residual", "bottleneck", "depthwise")
    width, stages = pick(rng, 16, 32, 32, 64), pick(rng, 3, 3, 4)
    blocks = [1, *rng.integers(1, 3 if kind == "plain" else 4, size=stages - 1).tolist()]
    batch_norm, he_init = rng.random() < 0.85, rng.random() < 0.5
    build = functools.partial(networks.deep_convnet, 10, width, blocks, kind, batch_norm, he_init)
    name = f"{kind} convnet {sum(blocks)}x{width} ({'batch' if batch_norm else 'group'} norm)"
    problem, batch_size = problems.images(rng, 16), pick(rng, 16, 32, 32, 32, 64)
    return Design(name, problem, build, batch_size, normalised=True, stacks=False)


def transformer(rng: np.random.Generator) -> Design:
    length, width = pick(rng, 8, 16, 24), pick(rng, 16, 32, 32, 64, 64, 96, 128)
    depth, norm_first = pick(rng, 1, 2, 2, 2 if width > 64 else 4), rng.random() < 0.7
    problem = problems.sequences(rng, length)
    sizes = (problem.outputs, length, width, depth)
    build = functools.partial(networks.transformer, *sizes, norm_first, pick(rng, 0.02, 0.2, 1.0))
    return Design(f"transformer {depth}x{width}", problem, build, pick(rng, 4, 8, 16), False)


def patch_transformer(rng: np.random.Generator) -> Design:
    width, depth, norm_first = pick(rng, 32, 48, 64), pick(rng, 2, 3, 4), rng.random() < 0.6
    std, problem = pick(rng, 0.02, 0.02, 0.5), problems.images(rng, 12)
    build = functools.partial(networks.patch_transformer, 10, width, depth, norm_first, std)
    return Design(f"patch transformer {depth}x{width}", problem, build, pick(rng, 8, 16), False)


def recurrent(rng: np.random.Generator) -> Design:
    length, width = pick(rng, 8, 12), pick(rng, 32, 64, 96)
    problem, std = problems.sequences(rng, length), pick(rng, 0.2, 1.0, 1.0)
    build = functools.partial(networks.recurrent, problem.outputs, length, width, std)
    return Design(f"lstm {width}", problem, build, pick(rng, 8, 16, 32), False)


# The share of the family that each kind makes up.
SHARES = {
    mlp: 0.38,
    patch_transformer: 0.06,
    large_mlp: 0.12,
    convnet: 0.13,
    deep_convnet: 0.14,
    transformer: 0.13,
    recurrent: 0.04,
}


def draw_design(rng: np.random.Generator) -> Design:
    return list(SHARES)[rng.choice(len(SHARES), p=list(SHARES.values()))](rng)
