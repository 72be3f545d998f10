"""The training loop that one trainee and a stack of them have in common."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lrpilot.trainees.examples import BatchOrder, Examples, example_losses
from lrpilot.trainees.graph import GraphedStep
from lrpilot.trainees.task import Task


@dataclass
class Window:
    """Still on the device. Row i is padded after `len(rates[i])` losses."""

    losses: Tensor  # [n, steps]
    sample: Tensor  # [n, 3, layers, coordinates]: see Reading.sample


@dataclass
class Evaluation:
    loss: Tensor  # [n]
    accuracy: Tensor  # [n]; NaN for regression
    outputs: Tensor  # [n, examples, ...]


class Trainees(ABC):
    """`size` trainees on one task, each with its own weights, optimizer state and batch order."""

    stands_for: np.ndarray  # see choose_coordinates
    network: list[float]  # see network_features

    def __init__(self, task: Task, seeds: Sequence[int], graph: bool) -> None:
        self.task, self.size, self.device = task, len(seeds), task.device
        self.orders = [self._order(seed) for seed in seeds]
        self.on_cuda = self.device.type == "cuda"
        self.graph = GraphedStep(self.device) if graph and self.on_cuda else None

    def _order(self, seed: int) -> BatchOrder:
        return BatchOrder(len(self.task.data.train), self.task.batch_size, seed)

    def reset(self, row: int, seed: int) -> None:
        """New weights and a blank optimizer, in the same memory, so that a graph stays valid."""
        self.orders[row] = self._order(seed)
        self._load(row, seed)

    def train(self, rates: Sequence[Sequence[float]]) -> Window:
        """Take one step for each rate. Rows may differ in length, and an empty one rests."""
        lengths = [len(row) for row in rates]
        longest = max(lengths)
        batches = np.zeros((longest, 2, self.size, self.task.batch_size), dtype=np.int64)
        table = np.zeros((longest, self.size))
        for row, length in enumerate(lengths):
            batches[:length, :, row] = self.orders[row].take(length)
            table[:length, row] = rates[row]
        batch_of, rate_of = self._upload(batches), self._upload(table)

        losses = torch.empty(longest, self.size, device=self.device)
        samples: dict[int, Tensor] = {}
        resting: list[tuple[Tensor, Tensor]] = []
        with self._running(), torch.enable_grad():
            for step in range(longest):
                if step in lengths:
                    # A stack steps as a whole, so rows that are done are put back afterwards.
                    state = self._row_state()
                    done = [row for row, length in enumerate(lengths) if length == step]
                    resting += [(part[row], part[row].clone()) for part in state for row in done]
                before = self._weights() if step + 1 in lengths else None
                if self.graph is None:
                    losses[step] = self._step(batch_of[step], rate_of[step])
                else:
                    losses[step] = self.graph.run(self._step, batch_of[step], rate_of[step])
                if before is not None:
                    samples[step + 1] = torch.stack([before, self._weights(), self._gradients()], 1)
        for part, saved in resting:
            part.copy_(saved)
        rows = [samples[length or longest][row] for row, length in enumerate(lengths)]
        return Window(losses.T, torch.stack(rows))

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.on_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _batch(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """[2, n, batch] from `BatchOrder` -> inputs and targets, [n * batch, ...]."""
        index, augmentation = batch.flatten(1)
        return self.task.data.train.batch(index, augmentation if self.task.augment else None)

    @torch.no_grad()
    def evaluate(self, examples: Examples) -> Evaluation:
        """In eval mode, on the same examples in the same order every time."""
        # On the CPU, chunks that fit the cache are faster than one large batch.
        pixels = examples.x[0].numel() * (1 if self.task.stacks_well else 8)
        chunk = max(8, (32 if self.on_cuda else 1) * 2**21 // pixels)
        chunks = torch.arange(len(examples), device=self.device).split(chunk)
        with self._running():
            outputs = torch.cat([self._predict(examples.batch(i)[0]) for i in chunks], 1).float()
        targets = examples.y.expand(self.size, *examples.y.shape)
        loss = example_losses(outputs, targets).flatten(1).mean(1)
        if targets.is_floating_point():
            return Evaluation(loss, torch.full_like(loss, torch.nan), outputs)
        return Evaluation(loss, (outputs.argmax(-1) == targets).flatten(1).float().mean(1), outputs)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if not self.on_cuda:
            yield
            return
        # An episode must be repeatable from its seed, which cuDNN's default kernels are not.
        cudnn, earlier = torch.backends.cudnn, torch.backends.cudnn.deterministic
        cudnn.deterministic = True
        try:
            with torch.cuda.device(self.device):
                yield
        finally:
            cudnn.deterministic = earlier

    @abstractmethod
    def state_dict(self, row: int) -> dict[str, Tensor]:
        """One trainee's weights, as the stock model names and shapes them."""

    @abstractmethod
    def output_weight(self) -> Tensor:
        """[n, weights] of the last matrix."""

    @abstractmethod
    def _load(self, row: int, seed: int) -> None: ...

    @abstractmethod
    def _step(self, batch: Tensor, rates: Tensor) -> Tensor:
        """One optimizer step at [n] float64 rates. Returns [n] losses and keeps the gradients."""

    @abstractmethod
    def _predict(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _weights(self) -> Tensor: ...

    @abstractmethod
    def _gradients(self) -> Tensor: ...

    def _row_state(self) -> list[Tensor]:
        """Everything that a step changes, as [n, ...] tensors. A lone trainee never rests."""
        return []
