"""The family's data: views of the shipped images, and generated problems."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lrpilot.tasks.examples import resident_data

VAL_SIZE = 512


@dataclass
class Problem:
    """On the CPU. The last VAL_SIZE examples are held out."""

    name: str
    x: Tensor
    y: Tensor
    outputs: int


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def pick(rng: np.random.Generator, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def sample_classes(rng: np.random.Generator, logits: Tensor) -> Tensor:
    return (logits + torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(-1)


@functools.cache
def _fashion(side: int) -> tuple[Tensor, Tensor]:
    """The training part alone, shrunk: the shipped validation and test parts stay unseen."""
    train = resident_data("fashion-mini", None, False, None, torch.device("cpu")).train
    x, y = train.batch(torch.arange(len(train)))
    x = F.adaptive_avg_pool2d(x, side)
    return x / x.std(), y


def images(rng: np.random.Generator, side: int) -> Problem:
    """Clothes: clean, or moved about and overlaid with others, which is as hard as photographs."""
    x, y = _fashion(side)
    if rng.random() < 0.4:
        order = torch.from_numpy(rng.permutation(len(y)))
        return Problem("clothes", x[order], y[order], 10)
    order = torch.from_numpy(rng.permutation(len(y)))
    held_out, rest = order[:VAL_SIZE], order[VAL_SIZE:]
    order = torch.cat([rest[torch.from_numpy(rng.integers(len(rest), size=16000))], held_out])
    clutter = x[rest[torch.from_numpy(rng.integers(len(rest), size=len(order)))]].mT
    x, strength, reach = x[order], rng.uniform(0.3, 1.5), int(rng.integers(1 + side // 4))
    moves = rng.integers(-reach, reach + 1, size=(32, 2)).tolist()
    for i, move in enumerate(moves):
        x[i :: len(moves)] = x[i :: len(moves)].roll(move, (2, 3))
    return Problem("clutter", (x + strength * clutter) / math.hypot(1, strength), y[order], 10)


def _teacher(rng: np.random.Generator, outputs: int) -> tuple[Tensor, Tensor]:
    """Correlated inputs, and the standardised outputs of a random network on their causes."""
    count, causes = int(log_uniform(rng, 4000, 24000)), int(log_uniform(rng, 4, 32))
    hidden = latent = normal(rng, count, causes)
    for _ in range(rng.integers(1, 4)):
        mixed = hidden @ normal(rng, hidden.shape[1], 32) / math.sqrt(hidden.shape[1])
        mixed = mixed * rng.uniform(0.8, 2.0) + 0.3 * normal(rng, 32)
        hidden = pick(rng, torch.tanh, torch.relu, torch.sin)(mixed)
    y = hidden @ normal(rng, 32, outputs)
    spectrum = torch.arange(1, causes + 1) ** -rng.uniform(0, 1)
    x = (latent * spectrum) @ normal(rng, causes, int(causes * rng.uniform(1, 3)))
    return x / x.std(), (y - y.mean(0)) / (y.std(0) + 1e-6)


def classification(rng: np.random.Generator) -> Problem:
    classes = int(log_uniform(rng, 2, 40))
    x, scores = _teacher(rng, classes)
    return Problem("teacher", x, sample_classes(rng, scores * log_uniform(rng, 1.5, 10)), classes)


def regression(rng: np.random.Generator) -> Problem:
    if rng.random() < 0.25:
        x = images(rng, 8).x
        problem = Problem("inpainting", x[:, :, :5].flatten(1), x[:, :, 5:].flatten(1), 24)
    else:
        outputs = int(log_uniform(rng, 1, 8))
        x, y = _teacher(rng, outputs)
        noise = log_uniform(rng, 0.03, 0.6) * normal(rng, *y.shape)
        problem = Problem("regression", x, y + noise, outputs)
    problem.y = (problem.y + rng.uniform(0, 1)) * log_uniform(rng, 0.2, 10)
    return problem


def sequences(rng: np.random.Generator, length: int) -> Problem:
    """Next-token prediction: image pixels in a few greys, or a generated language."""
    if rng.random() < 0.25:
        vocabulary, pixels = int(rng.integers(4, 17)), images(rng, 8).x.flatten(1)
        edges = pixels[:256].quantile(torch.linspace(0, 1, vocabulary + 1)[1:-1])
        tokens, name = torch.bucketize(pixels[:, 24 : 25 + length].contiguous(), edges), "pixels"
    else:
        vocabulary, name = int(log_uniform(rng, 16, 80)), "language"
        tokens = _language(rng, vocabulary, length + 1)
    return Problem(name, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous(), vocabulary)


def denoising(rng: np.random.Generator) -> tuple[Problem, Problem]:
    """Find the noise in a point of a curved sheet, given its strength. The two sheets differ."""
    size, causes, count = pick(rng, 8, 16, 48), int(rng.integers(2, 7)), 20000
    basis, bend = normal(rng, causes, size) / math.sqrt(causes), pick(rng, torch.sin, torch.tanh)
    predicts_noise = rng.random() < 0.7

    def problem(basis: Tensor) -> Problem:
        clean, noise = 1.5 * bend(normal(rng, count, causes) @ basis), normal(rng, count, size)
        share = torch.from_numpy(rng.random((count, 1), np.float32))
        noisy = (1 - share).sqrt() * clean + share.sqrt() * noise
        x = torch.cat([noisy, (share * torch.arange(1, 9) * 2).sin()], 1)
        return Problem("denoising", x, noise if predicts_noise else clean, size)

    return problem(basis), problem(basis + log_uniform(rng, 0.05, 0.4) * normal(rng, causes, size))


def drifting(rng: np.random.Generator) -> tuple[Problem, Problem]:
    """A problem, and the same with its inputs a little distorted. Some have no noise at all."""
    if rng.random() < 0.3:
        x, y = _teacher(rng, outputs := int(rng.integers(1, 5)))
        problem = Problem("exact values", x, y, outputs)
    else:
        problem = pick(rng, functools.partial(images, side=10), classification, regression)(rng)
    x = problem.x.flatten(1)
    mix = log_uniform(rng, 0.05, 0.6) * normal(rng, x.shape[1], x.shape[1]) / math.sqrt(x.shape[1])
    return problem, Problem(
        problem.name, (x + x @ mix).view_as(problem.x), problem.y, problem.outputs
    )


def shifted(rng: np.random.Generator, problem: Problem) -> Problem:
    """A related problem, to pre-train on: some tokens or inputs swapped, or the images turned."""
    x, y = problem.x, problem.y
    if x.dim() == 4:
        x = pick(rng, x.mT, x.flip(2), -x, -x.mT).contiguous()
        return Problem(problem.name, x, y, problem.outputs)
    order = np.arange(x.shape[1] if x.is_floating_point() else problem.outputs)
    moved = order[rng.random(len(order)) < rng.uniform(0.1, 0.8)]
    order[moved] = rng.permutation(moved)
    swap = torch.from_numpy(order)
    x, y = (x[:, swap], y) if x.is_floating_point() else (swap[x], swap[y])
    return Problem(problem.name, x, y, problem.outputs)


def _language(rng: np.random.Generator, vocabulary: int, length: int) -> Tensor:
    """Words of a fixed lexicon, each chosen given the one before, with Zipf's frequencies."""
    words, streams, count = int(log_uniform(rng, 20, 400)), 400, 20
    letters = 1 / np.arange(1, vocabulary)
    spelling = 1 + rng.choice(vocabulary - 1, size=(words, 7), p=letters / letters.sum())
    sizes = rng.integers(1, 7, size=words)[:, None]
    spelling = np.where(np.arange(7) < sizes, spelling, np.where(np.arange(7) == sizes, 0, -1))
    popular = 1 / np.arange(1, words + 1)
    choices = int(log_uniform(rng, 2, 30))
    followers = rng.choice(words, size=(words, choices), p=popular / popular.sum())
    text = [rng.integers(words, size=streams)]
    for _ in range(count * length // 3):
        text.append(followers[text[-1], rng.integers(choices, size=streams)])
    tokens = spelling[np.stack(text, axis=1)].ravel()
    tokens = tokens[tokens >= 0]
    return torch.from_numpy(tokens[: len(tokens) // length * length].reshape(-1, length))
