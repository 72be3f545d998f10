"""What trainees on a `TensorTask` share: batches as indices, and steps that a graph can hold."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrpilot.tasks.base import evaluating
from lrpilot.tasks.examples import BatchOrder
from lrpilot.tasks.tensors import Evaluation, TensorTask, evaluate
from lrpilot.trainees.base import Trainees


class ResidentTrainees(Trainees):
    task: TensorTask

    def __init__(self, task: TensorTask, seeds: Sequence[int], graph: bool) -> None:
        super().__init__(task, seeds, graph)
        self.orders = [self._order(seed) for seed in seeds]

    def _order(self, seed: int) -> BatchOrder:
        return BatchOrder(len(self.task.data.train), self.task.batch_size, seed)

    def reset(self, row: int, seed: int) -> None:
        """In the same memory, so that a graph stays valid."""
        self.orders[row] = self._order(seed)
        self._load(row, seed)

    def _batches(self, lengths: Sequence[int]) -> Tensor:
        batches = np.zeros((max(lengths), 2, self.size, self.task.batch_size), dtype=np.int64)
        for row, length in enumerate(lengths):
            batches[:length, :, row] = self.orders[row].take(length)
        return self._upload(batches)

    def _run(self, step: Callable[[Tensor, Tensor], Tensor], batch: Tensor, values: Any) -> Tensor:
        """`step` gets the values as a float64 tensor, which is how they can enter a graph."""
        tensor = self._upload(np.array(values, dtype=np.float64))
        return step(batch, tensor) if self.graph is None else self.graph.run(step, batch, tensor)

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.on_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _batch(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """[2, n, batch] from `BatchOrder` -> inputs and targets, [n * batch, ...]."""
        index, augmentation = batch.flatten(1)
        return self.task.data.train.batch(index, augmentation if self.task.augment else None)

    def score(self, part: str) -> Evaluation:
        examples = getattr(self.task.data, part)
        # On the CPU, chunks that fit the cache are faster than one large batch.
        pixels = examples.x[0].numel() * (1 if self.task.stacks_well else 8)
        chunk = max(8, (32 if self.on_cuda else 1) * 2**21 // pixels)
        with self._running(), evaluating(self.model), self.task.randomness(0).active():
            return evaluate(self._predict, examples, chunk)

    @abstractmethod
    def _load(self, row: int, seed: int) -> None: ...

    @abstractmethod
    def _predict(self, x: Tensor) -> Tensor: ...
