"""Networks of unusual sizes: sines, constants in raw units, and toys."""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.tasks.family import networks, problems
from lrpilot.tasks.family.designs import Design
from lrpilot.tasks.family.problems import Problem, log_uniform, normal, pick

_EXAMPLES = 20_000


class Sine(nn.Module):
    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return (self.frequency * x).sin()


def _siren(inputs: int, outputs: int, width: int, depth: int, frequency: float) -> nn.Sequential:
    """Sitzmann et al. 2020 (arXiv 2006.09661): tiny weights, which a large frequency magnifies."""
    sizes = [inputs, *[width] * depth, outputs]
    layers = list(map(nn.Linear, sizes, sizes[1:]))
    for i, layer in enumerate(layers):
        bound = math.sqrt(6 / width) / frequency if i else 1 / inputs
        nn.init.uniform_(layer.weight, -bound, bound)
    return nn.Sequential(*[part for layer in layers for part in (layer, Sine(frequency))][:-1])


def sines(rng: np.random.Generator) -> Design:
    """A field of blobs, from its coordinates."""
    inputs, outputs, blobs = pick(rng, 1, 2, 2, 3), pick(rng, 1, 3), int(log_uniform(rng, 10, 200))
    x, centres = (
        2 * torch.from_numpy(rng.random((n, inputs), np.float32)) - 1 for n in (_EXAMPLES, blobs)
    )
    y = (-(torch.cdist(x, centres) / log_uniform(rng, 0.05, 0.3)).square()).exp()
    y = y @ normal(rng, blobs, outputs)
    y = y / y.std() + log_uniform(rng, 0.01, 0.2) * normal(rng, _EXAMPLES, outputs)
    width, depth, frequency = pick(rng, 32, 64, 96), pick(rng, 2, 3, 4), pick(rng, 10, 20, 30)
    build = functools.partial(_siren, inputs, outputs, width, depth, frequency)
    problem = Problem("a field", x, y * log_uniform(rng, 0.2, 1), outputs)
    return Design(
        f"sines {depth}x{width}",
        problem,
        build,
        pick(rng, 64, 128, 256),
        False,
        stacks=False,
    )


class Law(nn.Module):
    """A formula of the first inputs, whose constants are learned, plus a network of the rest."""

    def __init__(self, guesses: Tensor, network: nn.Module | None) -> None:
        super().__init__()
        self.amount, self.rate, self.offset = (nn.Parameter(guess.clone()) for guess in guesses)
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        y = self.amount * x[:, :1] * (-self.rate.abs() * x[:, 1:2]).exp() + self.offset * x[:, 2:3]
        return y if self.network is None else y + self.network(x[:, 3:])


def constants(rng: np.random.Generator) -> Design:
    rest, alone = problems.regression(rng), rng.random() < 0.25
    truth = torch.tensor([log_uniform(rng, 0.5, 20) for _ in range(3)])
    x = normal(rng, len(rest.y), 3)
    x[:, 1] = x[:, 1].abs() / truth[1]
    with torch.no_grad():
        y = Law(truth, None)(x) + (0.3 * normal(rng, len(x), 1) if alone else rest.y[:, :1])
    guesses = torch.tensor([1.0, 1.0, pick(rng, 0.0, 1.0)])
    sizes = (rest.x.shape[1], 1, pick(rng, 32, 64), pick(rng, 1, 2, 3))
    activation = pick(rng, "tanh", "relu")

    def build() -> nn.Module:
        return Law(guesses, None if alone else networks.mlp(*sizes, "none", activation, False))

    problem = Problem("a law", torch.cat([x, rest.x], 1), y, 1)
    name = "constants alone" if alone else "constants beside an mlp"
    return Design(name, problem, build, pick(rng, 32, 64, 128), False, stacks=False)


def toy(rng: np.random.Generator) -> Design:
    """A few hundred weights, often on a plateau from which only long steps lead."""
    inputs, outputs = pick(rng, 3, 6, 10), pick(rng, 1, 1, 3)
    x = normal(rng, _EXAMPLES // 4, inputs)
    first, second = (x @ normal(rng, inputs, outputs) / math.sqrt(inputs) for _ in range(2))
    y = pick(rng, first, first + second.tanh(), first * second, first.abs(), (2 * first).cos())
    y = (y - y.mean()) / y.std() + rng.uniform(0.1, 0.4) * normal(rng, *y.shape)
    if outputs > 1 and rng.random() < 0.7:
        y = y.argmax(1)
    else:
        y = (y + pick(rng, 0, 0, rng.uniform(0, 4))) * pick(rng, 1, 1, log_uniform(rng, 0.1, 30))
    width, depth = pick(rng, 16, 24, 32, 64), pick(rng, 1, 1, 2, 3)
    kinds = (pick(rng, "none", "none", "none", "layer"), pick(rng, *networks.ACTIVATIONS))
    build = functools.partial(networks.mlp, inputs, outputs, width, depth, *kinds, False)
    problem, batch_size = Problem("a curve", x, y, outputs), round(log_uniform(rng, 1, 128))
    return Design(f"toy {depth}x{width}", problem, build, batch_size, False, stacks=False)
