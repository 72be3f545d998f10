"""A small training problem for every seed: its data, network, loss, units, optimizer and length."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adadelta": optim.Adadelta,
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
}
_OPTIMIZER_SHARES = (5, 3, 2, 2, 2, 2, 1, 1, 0.5, 0.5, 1)
_NETWORKS = {
    "mlp": 8,
    "linear": 1,
    "zeros": 1,
    "residual": 2,
    "batchnorm": 2,
    "conv": 1,
    "table": 1,
}
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "squared": F.mse_loss,
    "absolute": F.l1_loss,
    "classes": F.cross_entropy,
    "binary": F.binary_cross_entropy_with_logits,
}
_INPUTS, _CLASSES, _TOKENS, _EXAMPLES, _HELD_OUT = 8, 4, 12, 4096, 1024


@dataclass(frozen=True)
class Problem:
    seed: int
    optimizer: str = "sgd"
    roles: bool = True
    network: str = "mlp"
    activation: str = "tanh"
    width: int = 48
    depth: int = 1
    teacher: str = "smooth"
    loss: str = "squared"
    loss_unit: float = 1.0
    input_unit: float = 1.0
    input_mean: float = 0.0  # in units, as is the targets'
    target_unit: float = 1.0
    target_mean: float = 0.0
    batch: int = 32
    steps: int = 200
    planned: int = 200  # more than `steps` in a run that is stopped early


def draw(seed: int) -> Problem:
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.2g}")

    def at_times(share: float, value: float, usual: float = 1.0) -> float:
        return value if rng.random() < share else usual

    network = rng.choices(list(_NETWORKS), list(_NETWORKS.values()))[0]
    loss, steps = rng.choices(list(LOSSES), (5, 1, 3, 1))[0], int(between(50, 300))
    numbers, regression = network != "table", loss in ("squared", "absolute")
    return Problem(
        seed,
        optimizer=rng.choices(list(OPTIMIZERS), _OPTIMIZER_SHARES)[0],
        roles=rng.random() < 0.6,
        network=network,
        activation=rng.choice(list(_ACTIVATIONS)),
        width=int(between(12, 64)),
        depth=rng.choice((1, 1, 2, 3)),
        teacher=rng.choice(("linear", "smooth", "smooth", "product")),
        loss=loss,
        loss_unit=at_times(0.35, between(1e-8, 1e8)),
        input_unit=at_times(0.2 * numbers, between(0.03, 100)),
        input_mean=at_times(0.15 * numbers, between(0.5, 3), 0.0),
        target_unit=at_times(0.3 * regression, between(1e-2, 1e5)),
        target_mean=at_times(0.2 * regression, between(0.5, 5), 0.0),
        batch=int(between(4 if network == "batchnorm" else 1, 256)),
        steps=steps,
        planned=int(steps * at_times(0.2, between(2, 1000))),
    )


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _network(problem: Problem, outputs: int) -> nn.Module:
    kind, width, activation = problem.network, problem.width, _ACTIVATIONS[problem.activation]
    if kind in ("linear", "zeros"):
        model = nn.Linear(_INPUTS, outputs)
        for weight in model.parameters() if kind == "zeros" else ():
            nn.init.zeros_(weight)
        return model

    def layer(inputs: int) -> list[nn.Module]:
        norm = [nn.BatchNorm1d(width)] if kind == "batchnorm" else []
        return [nn.Linear(inputs, width), *norm, activation()]

    if kind == "residual":
        blocks = [
            _Residual(nn.LayerNorm(width), *layer(width), nn.Linear(width, width))
            for _ in range(min(problem.depth, 2))
        ]
        return nn.Sequential(nn.Linear(_INPUTS, width), *blocks, nn.Linear(width, outputs))
    if kind == "conv":
        convolution = nn.Conv1d(1, 6, 3, padding=1)
        stem = [nn.Unflatten(1, (1, _INPUTS)), convolution, activation(), nn.Flatten()]
        layers = [*stem, *layer(6 * _INPUTS)]
    elif kind == "table":
        layers = [nn.Embedding(_INPUTS * _TOKENS, 4), nn.Flatten(), *layer(4 * _INPUTS)]
    else:
        layers = layer(_INPUTS)
    hidden = [part for _ in range(problem.depth - 1) for part in layer(width)]
    return nn.Sequential(*layers, *hidden, nn.Linear(width, outputs))


def _examples(problem: Problem, outputs: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(_EXAMPLES + _HELD_OUT, _INPUTS)
    if problem.teacher == "product":
        y = x[:, :outputs] * x[:, 1 : outputs + 1]
    elif problem.teacher == "linear":
        y = x @ torch.randn(_INPUTS, outputs)
    else:
        y = (x @ torch.randn(_INPUTS, 16) / 2).tanh() @ torch.randn(16, outputs)
    y = y / y.std() + 0.2 * torch.randn_like(y)
    if problem.loss in ("classes", "binary"):
        y = y.argmax(1) if problem.loss == "classes" else (y > 0).float()
    else:
        y = (y + problem.target_mean) * problem.target_unit
    if problem.network == "table":
        tokens = (2 * x + _TOKENS / 2).long().clamp(0, _TOKENS - 1)
        return tokens + _TOKENS * torch.arange(_INPUTS), y
    return (x + problem.input_mean) * problem.input_unit, y


class Trial:
    """The problem at its first step. Every trial of it has the same weights and batches."""

    def __init__(self, problem: Problem) -> None:
        torch.manual_seed(problem.seed)
        self.problem, outputs = problem, _CLASSES if problem.loss == "classes" else 1
        self.model, self.criterion = _network(problem, outputs), LOSSES[problem.loss]
        self.x, self.y = _examples(problem, outputs)
        self.rows = torch.randint(_EXAMPLES, (problem.steps, problem.batch))

    def loss(self, step: int) -> Tensor:
        rows = self.rows[step]
        return self.problem.loss_unit * self.criterion(self.model(self.x[rows]), self.y[rows])

    @torch.no_grad()
    def score(self) -> float:
        """The held-out loss, without the loss's unit. Infinite if it is not finite."""
        value = self.criterion(self.model.eval()(self.x[_EXAMPLES:]), self.y[_EXAMPLES:]).item()
        self.model.train()
        return value if math.isfinite(value) else math.inf

    def constant_score(self) -> float:
        """That of the best guess which ignores the inputs."""
        y = self.y[_EXAMPLES:]
        match self.problem.loss:
            case "classes":
                guess = y.bincount(minlength=_CLASSES).log().expand(len(y), -1)
            case "binary":
                guess = y.mean().logit().expand_as(y)
            case name:
                guess = (y.mean() if name == "squared" else y.median()).expand_as(y)
        return self.criterion(guess, y).item()
