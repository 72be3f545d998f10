"""A user's training loop for every seed: its start, data, objective, constraints and mishaps."""

import copy
import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lrpilot.control.schedule import warmup_and_decay

_STARTS = {"scratch": 10, "whole": 2.5, "adapters": 3.5, "frozen body": 1.5, "thawed": 2}
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}
_INPUTS, _CLASSES, _UNITS = 8, 4, 16
_VALIDATION, _HELD_OUT, _FEWEST_EXAMPLES = 256, 1024, 96
_CURRICULUM = (0.3, 0.6, 1.0)  # the size of the inputs in each third of the run
_PRETRAINING_STEPS, _PRETRAINING_BATCH = 400, 64
_TURNS = 6


@dataclass(frozen=True, repr=False)
class Loop:
    seed: int
    steps: int = 200
    start: str = "scratch"  # or how a pretrained network is tuned
    shift: float = 0.0  # from the pretrained network's task (0) to an unrelated one (1)
    rank: int = 0
    adapter_layers: bool = False  # an adapter is two `Linear`s, and not two plain matrices
    idle_teacher: bool = False  # the module also holds a frozen, trained network
    width: int = 32
    depth: int = 2
    activation: str = "gelu"
    layer_norm: bool = False
    first_weights: float = 1.0  # a factor on PyTorch's
    task: str = "regression"
    target: str = "smooth"
    noise: float = 0.1
    batch: int = 32
    accumulation: int = 1  # batches in a step
    steps_a_pass: int | None = None  # None for a stream
    shuffled: bool = True
    tells_passes: bool = False
    validates_every: int = 0
    second: str = ""  # how a second loss comes in: "annealed", "switched" or "turns"
    second_weight: float = 1.0
    penalty: bool = False  # the second loss is the size of the features, and not another task
    curriculum: bool = False
    pruned: float = 0.0  # the share of each hidden matrix that is masked from half-time
    clamp: float = 0.0
    clip: float = 0.0
    nans_every: int = 0
    nans_in_a_row: int = 1
    outliers_every: int = 0
    outlier_size: float = 1.0
    loss_unit: float = 1.0
    loss_offset: float = 0.0  # in units

    def __repr__(self) -> str:
        """The call that builds it, without the defaults."""
        unusual = [
            field.name for field in fields(self) if getattr(self, field.name) != field.default
        ]
        return f"Loop({', '.join(f'{name}={getattr(self, name)!r}' for name in unusual)})"


def draw(seed: int) -> Loop:
    rng, settings = random.Random(seed), dict[str, Any]()

    def between(low: float, high: float) -> float:
        return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.2g}")

    def whole(low: int, high: int) -> int:
        return min(high, round(between(low, high)))

    def at_times(share: float, **values: Any) -> None:
        if rng.random() < share:
            settings.update(values)

    steps, start = whole(100, 400), rng.choices(list(_STARTS), list(_STARTS.values()))[0]
    settings["activation"] = rng.choice(list(_ACTIVATIONS))
    if start == "scratch":
        depth = rng.choices((0, 1, 2, 3), (1, 3, 4, 1))[0]
        target = rng.choice(("linear", "smooth", "smooth", "product", "wave"))
        settings.update(width=whole(16, 64), depth=depth, target=target if depth else "linear")
        at_times(0.2 * bool(depth), layer_norm=True)
        at_times(0.35, first_weights=rng.choice((between(0.01, 0.3), between(2, 6))))
    else:
        settings.update(width=rng.choice((32, 64)), shift=between(0.2, 1))
    at_times(start == "adapters", rank=rng.choice((2, 4, 8)), adapter_layers=rng.random() < 0.5)
    at_times(0.12, idle_teacher=True)
    at_times(0.45, task="classification")

    batch, accumulation = whole(2, 128), rng.choices((1, 2, 4), (17, 2, 1))[0]
    if rng.random() < 0.75:
        steps_a_pass = whole(1, 60)
        batch = max(batch, math.ceil(_FEWEST_EXAMPLES / (steps_a_pass * accumulation)))
        settings.update(steps_a_pass=steps_a_pass, shuffled=rng.random() < 0.6)
        at_times(0.6, tells_passes=True)
    at_times(0.5, validates_every=steps // whole(5, 25))

    second = rng.choice(("annealed", "switched", "turns"))
    has_features = settings.get("depth") != 0 and start != "frozen body"
    penalty = has_features and second != "turns" and rng.random() < 0.35
    at_times(0.3, second=second, second_weight=between(0.5, 20), penalty=penalty)
    at_times(0.12, curriculum=True)
    trains_body = start not in ("adapters", "frozen body")
    at_times(0.18 * trains_body * has_features, pruned=between(0.5, 0.9))
    at_times(0.1, clamp=between(0.2, 1))
    at_times(0.25, clip=between(0.1, 5))
    at_times(0.15, nans_every=whole(15, 90), nans_in_a_row=rng.choice((1, 1, 2, 3, 5)))
    at_times(0.12, outliers_every=whole(15, 90), outlier_size=between(3, 50))
    at_times(0.2, loss_unit=between(1e-3, 1e3))
    at_times(0.1, loss_offset=-between(0.3, 30))
    noise = between(0.03, 0.4)
    return Loop(seed, steps, start, noise=noise, batch=batch, accumulation=accumulation, **settings)


class _Adapted(nn.Module):
    """A frozen layer, and a low-rank correction that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int, layers: bool) -> None:
        super().__init__()
        self.base, self.layers = base, layers
        down = nn.Linear(base.in_features, rank, bias=False)
        up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(up.weight)
        self.down, self.up = (down, up) if layers else (down.weight, up.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.layers:
            return self.base(x) + self.up(self.down(x))
        return self.base(x) + x @ self.down.T @ self.up.T


class _Network(nn.Module):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.body, size = nn.Sequential(), _INPUTS
        for _ in range(loop.depth):
            norm = [nn.LayerNorm(loop.width)] if loop.layer_norm else []
            self.body.extend([nn.Linear(size, loop.width), *norm, _ACTIVATIONS[loop.activation]()])
            size = loop.width
        self.head = nn.Linear(size, _CLASSES if loop.task == "classification" else 1)
        self.second_head = nn.Linear(size, 1) if loop.second and not loop.penalty else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and the second head's or else the features."""
        features = self.body(x)
        second = features if self.second_head is None else self.second_head(features)
        return self.head(features), second


def _signals(loop: Loop, x: Tensor) -> Tensor:
    """Of about unit size: a column for each class, and a last one for the second task."""
    columns = _CLASSES + 1
    if loop.target == "linear":
        return x @ torch.randn(_INPUTS, columns) / math.sqrt(_INPUTS)
    if loop.target == "product":
        return x[..., :columns] * x[..., 1 : columns + 1]
    if loop.target == "wave":
        return 1.4 * (2 * x[..., :columns]).sin()
    source, shift = torch.Generator().manual_seed(0), 1.0 if loop.start == "scratch" else loop.shift

    def shifted(angle: float, *shape: int) -> Tensor:
        own = torch.randn(shape)
        return math.cos(angle) * torch.randn(shape, generator=source) + math.sin(angle) * own

    # The inner layer moves less, so that pretrained features are worth keeping.
    inner = shifted(shift * math.pi / 8, _INPUTS, _UNITS)
    outer = shifted(shift * math.pi / 2, _UNITS, columns)
    return (x @ inner / 2).tanh() @ outer / 3


def _examples(loop: Loop, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and the second task's targets, each [stage, example, ...]."""
    sizes = torch.tensor(_CURRICULUM if loop.curriculum else (1.0,))[:, None, None]
    x = sizes * torch.randn(count, _INPUTS)
    y = _signals(loop, x) + sizes * loop.noise * torch.randn(count, _CLASSES + 1)
    first = y[..., :_CLASSES].argmax(-1) if loop.task == "classification" else y[..., :1]
    return x, first, y[..., _CLASSES:]


def _criterion(prediction: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(prediction, y) if y.is_floating_point() else F.cross_entropy(prediction, y)


@functools.cache
def _pretrained(task: str, width: int, activation: str) -> _Network:
    """Shared, so copy it. It seeds the global generator."""
    loop = Loop(0, start="whole", task=task, width=width, activation=activation)
    torch.manual_seed(1)
    model = _Network(loop)
    x, y, _ = _examples(loop, _PRETRAINING_STEPS * _PRETRAINING_BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = zip(x[0].split(_PRETRAINING_BATCH), y[0].split(_PRETRAINING_BATCH), strict=True)
    for step, (inputs, targets) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.02 * warmup_and_decay(step, _PRETRAINING_STEPS)
        _criterion(model(inputs)[0], targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _model(loop: Loop) -> _Network:
    tuned = loop.start != "scratch"
    source = _pretrained(loop.task, loop.width, loop.activation) if tuned else None
    teacher = _pretrained(loop.task, 64, loop.activation) if loop.idle_teacher else None
    torch.manual_seed(loop.seed)
    model = _Network(loop)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= loop.first_weights
    if source is not None:
        model.body, model.head = copy.deepcopy((source.body, source.head))
        model.body.requires_grad_(loop.start == "whole")
    if loop.start == "adapters":
        adapt = functools.partial(_Adapted, rank=loop.rank, layers=loop.adapter_layers)
        layers = [adapt(part) if isinstance(part, nn.Linear) else part for part in model.body]
        model.body, model.head = nn.Sequential(*layers), adapt(model.head.requires_grad_(False))
    if teacher is not None:
        model.teacher = copy.deepcopy(teacher).requires_grad_(False)
    return model


def _rows(loop: Loop, order: int) -> Tensor:
    """The examples of each batch, [step, batch of the step, example]."""
    steps_a_pass = loop.steps_a_pass or loop.steps
    count, passes = steps_a_pass * loop.accumulation * loop.batch, -(-loop.steps // steps_a_pass)
    generator = torch.Generator().manual_seed(order)
    orders = [torch.randperm(count, generator=generator) for _ in range(passes)]
    rows = torch.cat(orders if loop.shuffled else orders[:1] * passes)
    return rows.view(-1, loop.accumulation, loop.batch)


class Trial:
    """The loop at its first step. Its trials differ only by `order`, the seed of the batches."""

    def __init__(self, loop: Loop, order: int = 0) -> None:
        self.loop, self.model, self.rows = loop, _model(loop), _rows(loop, order)
        count = int(self.rows.max()) + 1
        self.validation = slice(count, count + _VALIDATION)
        self.held_out = slice(count + _VALIDATION, None)
        self.stages = list(zip(*_examples(loop, count + _VALIDATION + _HELD_OUT), strict=True))
        self.masks: list[tuple[Tensor, Tensor]] = []
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._constrain()

    def train(
        self,
        update: Callable[[int, list[Tensor]], object],
        validated: Callable[[float], object] | None = None,
    ) -> float:
        """Runs the loop, to its score. `update` gets the step and the losses of its batches."""
        loop = self.loop
        weights = list(self.model.parameters())
        for step in range(loop.steps):
            if step == loop.steps // 2:
                self._half_time()
            for weight in weights:
                weight.grad = None
            losses = [self._training_loss(step, rows) for rows in self.rows[step]]
            for loss in losses:
                (loss / len(losses) if len(losses) > 1 else loss).backward()
            if loop.clip:
                nn.utils.clip_grad_norm_(self._trained, loop.clip, foreach=True)
            update(step, [loss.detach() for loss in losses])
            self._constrain()
            due = _recurs(step, loop.validates_every) or step == loop.steps - 1
            if validated and loop.validates_every and due:
                # Without the offset, since a validation measure must be positive.
                validated(loop.loss_unit * self._measure(step, self.validation))
        return self.score()

    def score(self) -> float:
        """The last step's objective on held-out data, without unit or offset; or infinity.

        The masks and the clamp are part of the objective, so weights that escape them gain nothing.
        """
        self._constrain()
        value = self._measure(self.loop.steps - 1, self.held_out)
        return value if math.isfinite(value) else math.inf

    def _batch(self, step: int, rows: Tensor | slice) -> list[Tensor]:
        return [part[rows] for part in self.stages[step * len(self.stages) // self.loop.steps]]

    def _objective(self, batch: list[Tensor], first: bool, second: float) -> Tensor:
        x, y, second_y = batch
        prediction, other = self.model(x)
        if not second:
            return _criterion(prediction, y)
        extra = other.square().mean() if self.loop.penalty else F.mse_loss(other, second_y)
        extra = second * self.loop.second_weight * extra
        return _criterion(prediction, y) + extra if first else extra

    def _second_share(self, step: int) -> float:
        progress = step / self.loop.steps
        if self.loop.second == "annealed":
            return min(max(3 * progress - 1, 0.0), 1.0)
        return float(progress >= 0.5 if self.loop.second == "switched" else bool(self.loop.second))

    def _training_loss(self, step: int, rows: Tensor) -> Tensor:
        loop, batch = self.loop, self._batch(step, rows)
        if _recurs(step, loop.outliers_every):
            # Negated, so that the labels are wrong too.
            batch[0] *= -loop.outlier_size
            for targets in filter(Tensor.is_floating_point, batch[1:]):
                targets *= loop.outlier_size
        if _recurs(step, loop.nans_every, loop.nans_in_a_row):
            batch[0][0] = math.nan
        if loop.second == "turns":
            turn = step * _TURNS // loop.steps % 2
            loss = self._objective(batch, first=not turn, second=turn)
        else:
            loss = self._objective(batch, first=True, second=self._second_share(step))
        return loop.loss_unit * (loss + loop.loss_offset)

    @torch.no_grad()
    def _measure(self, step: int, rows: slice) -> float:
        """The objective as it stands at this step. Tasks that take turns both count."""
        batch = self._batch(step, rows)
        return self._objective(batch, first=True, second=self._second_share(step)).item()

    def _half_time(self) -> None:
        if self.loop.start == "thawed":
            self._trained += self.model.body.requires_grad_(True).parameters()
        for weight in self.model.body.parameters() if self.loop.pruned else ():
            if weight.dim() == 2:
                size = weight.detach().abs()
                self.masks.append((weight, size > size.quantile(self.loop.pruned)))

    @torch.no_grad()
    def _constrain(self) -> None:
        for weight, mask in self.masks:
            weight.mul_(mask)
        for weight in self._trained if self.loop.clamp else ():
            weight.clamp_(-self.loop.clamp, self.loop.clamp)


def _recurs(step: int, period: int, length: int = 1) -> bool:
    """Whether the step is among the last `length` of a period. A period of 0 never comes."""
    return bool(period) and step % period >= period - length
