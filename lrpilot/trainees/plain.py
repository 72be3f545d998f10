"""A trainee on any task: its model, batches, loss and optimizer, as they are."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lrpilot.control.schedule import Controls
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.tensors import Evaluation
from lrpilot.trainees.base import LoneTrainee
from lrpilot.watch.probe import probe_groups


class PlainTrainee(LoneTrainee):
    def __init__(self, task: BaseTask, seed: int) -> None:
        super().__init__(task, [seed], graph=False)
        self.reset(0, seed)

    def reset(self, row: int, seed: int) -> None:
        self.model = self.task.new_model(seed)
        self._take_optimizer(self.task.optimizer_for(self.model), clips=True)
        self.probe, self.plan = probe_groups(self.optimizer.param_groups)
        self.randomness, self.stream = self.task.randomness(seed + 1), self.task.batches(seed)

    def close(self) -> None:
        self.stream = iter(())  # a DataLoader's workers end with its iterator

    def _batches(self, lengths: Sequence[int]) -> Iterator[Any]:
        return itertools.islice(self.stream, lengths[0])

    def _step(self, batch: Any, controls: Sequence[Controls]) -> Tensor:
        loss = self.task.compute_gradients(self.model, batch)
        with self.task.blaming("optimizer.step()"):
            self._update(controls[0], self.optimizer.step)
        return loss

    def score(self, part: str) -> Evaluation:
        with self._running():
            score = self.task.score(self.model, part)
        accuracy = math.nan if score.accuracy is None else score.accuracy
        values = torch.tensor([[score.loss], [accuracy], [score.objective]], device=self.device)
        return Evaluation(values[0], values[1], torch.cat(score.outputs).float()[None], values[2])

    def output_weight(self) -> Tensor:
        return self.probe.tensors[self.plan.output_row].detach().float().reshape(1, -1)
