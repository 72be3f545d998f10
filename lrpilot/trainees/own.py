"""A trainee on the user's own task: their model, batches, loss and optimizer, as they are."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lrpilot.control.controls import Controls
from lrpilot.tasks.base import BaseTask
from lrpilot.trainees.base import Evaluation, Trainees
from lrpilot.watch.groups import GroupWriter
from lrpilot.watch.probe import probe_groups


class OwnTrainee(Trainees):
    def __init__(self, task: BaseTask, seed: int) -> None:
        super().__init__(task, [seed], graph=False)
        self.reset(0, seed)

    def reset(self, row: int, seed: int) -> None:
        self.model = self.task.new_model(seed)
        self.optimizer = self.task.optimizer_for(self.model)
        self.writer = GroupWriter(self.optimizer)
        self.probe, self.plan = probe_groups(self.optimizer.param_groups)
        self.randomness, self.stream = self.task.randomness(seed + 1), self.task.batches(seed)

    def close(self) -> None:
        self.stream = iter(())  # a DataLoader's workers end with its iterator

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with super()._running(), self.randomness.active():
            yield

    def _batches(self, lengths: Sequence[int]) -> Iterator[Any]:
        return itertools.islice(self.stream, lengths[0])

    def _step(self, batch: Any, controls: Sequence[Controls]) -> Tensor:
        self.writer.write(controls[0])
        loss = self.task.batch_loss(self.model, batch)
        self.model.zero_grad()
        self.task.backward(self.model, loss)
        if self.sampling:  # now, because some optimizers overwrite them
            self.gradients = self.probe.gradients()
        with self.task.blaming("optimizer.step()"):
            self.optimizer.step()
        return loss.detach()

    def score(self, part: str) -> Evaluation:
        with super()._running():
            score = self.task.score(self.model, part)
        values = [score.loss, math.nan if score.accuracy is None else score.accuracy]
        loss, accuracy, objective = torch.tensor([*values, score.objective]).to(self.device)[
            :, None
        ]
        metric = None if score.metric is None else objective
        return Evaluation(loss, accuracy, torch.cat(score.outputs).float()[None], metric)

    def state_dict(self, row: int = 0) -> dict[str, Tensor]:
        return self.model.state_dict()

    def output_weight(self) -> Tensor:
        return self.probe.tensors[self.plan.output_row].detach().float().reshape(1, -1)

    def _weights(self) -> Tensor:
        return self.probe.weights()[None]

    def _gradients(self) -> Tensor:
        return self.gradients[None]

    def _all_gradients(self, row: int) -> list[Tensor | None]:
        return [p.grad for p in self.model.parameters()]
