"""One trainee on resident data: any module, with a stock optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lrpilot.control.schedule import Controls
from lrpilot.fast import SmallMapConv, accelerate
from lrpilot.optim.step import WhitenedAdamW
from lrpilot.tasks.examples import example_losses
from lrpilot.tasks.tensors import TensorTask
from lrpilot.trainees.base import LoneTrainee
from lrpilot.trainees.resident import ResidentTrainees
from lrpilot.watch.probe import Probe, plan_sample
from lrpilot.watch.roles import embedding_tables, grouped, param_groups, roles_by_name

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 1024.0


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def rewritten(task: TensorTask, model: nn.Module) -> tuple[nn.Module, list[dict[str, Any]]]:
    """`accelerate`, and the groups of the result, in which a rewritten kernel keeps its role."""
    roles = roles_by_name(model)
    example = task.data.train.batch(torch.arange(2, device=task.device))[0]
    model = accelerate(model, example, weight_decay=task.optimizer.weight_decay > 0)
    tensors = []
    for name, role in roles.items():
        owner, attribute = _owner(model, name)
        split = isinstance(owner, SmallMapConv) and attribute == "weight"
        parts = [owner.live, owner.dead] if split else [getattr(owner, attribute)]
        tensors += [(part, role) for part in parts if part is not None]
    return model, grouped(tensors)


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


class Trainee(ResidentTrainees, LoneTrainee):
    """`level_only` promises even factors, and saves small networks a call for each role."""

    def __init__(
        self,
        task: TensorTask,
        seed: int,
        fast: bool = True,
        precision: str = "auto",
        level_only: bool = False,
        lane: int = 0,
    ) -> None:
        self.lane = lane
        super().__init__(task, [seed], graph=fast)
        self.model = task.new_model(seed)
        self.randomness = task.randomness(seed + 1)
        self.dtype = autocast_dtype(precision, self.device)
        scaled = self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, _FIRST_SCALE, enabled=scaled)

        # Coordinates are chosen on the stock model, so that both forms give the same features.
        roles = roles_by_name(self.model)
        shapes = [self.model.get_parameter(name).shape for name in roles]
        self.plan, names = plan_sample(shapes, list(roles.values())), list(roles)
        self.model, groups = (
            rewritten(task, self.model) if fast else (self.model, param_groups(self.model))
        )
        self.probe = Probe([self._locate(names[i], index) for i, index in self.plan.picks])
        self.output_name = names[self.plan.picks[self.plan.output_row][0]]
        if level_only:
            groups = [{"params": [p for group in groups for p in group["params"]]}]

        # A fused kernel takes its momentum as a number, which a graph would freeze. So the update
        # is captured only with the level alone, whose rate then lies on the device.
        self.rate = torch.ones((), device=self.device) if self.graph and level_only else None
        extra: dict[str, Any] = {"fused": True} if fast else {}
        if self.rate is not None and task.optimizer.adaptive and self.on_cuda:
            extra["capturable"] = True
        optimizer = (
            WhitenedAdamW(groups, self.model, embedding_tables(self.model))
            if task.optimizer.name == "pilot"
            else task.optimizer.build(groups, 1.0, **extra)
        )
        self._take_optimizer(optimizer, clips=False)
        if self.rate is not None:
            self.optimizer.param_groups[0]["lr"] = self.rate
        if fast and not task.optimizer.adaptive:
            # Fused SGD leaves these undefined when the scaler skips its first step.
            for p in self.model.parameters():
                self.optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)

    def _locate(self, name: str, index: Tensor) -> tuple[Tensor, Tensor]:
        owner, attribute = _owner(self.model, name)
        if isinstance(owner, SmallMapConv) and attribute == "weight":
            return owner.live, owner.locate(index)
        return getattr(owner, attribute), index

    def output_weight(self) -> Tensor:
        return getattr(*_owner(self.model, self.output_name)).detach().reshape(1, -1)

    def _load(self, row: int, seed: int) -> None:
        self.model.load_state_dict(self.task.new_model(seed).state_dict())
        self.randomness = self.task.randomness(seed + 1)
        if self.pilot is not None:
            self.pilot.forget()
        for state in self.optimizer.state.values():
            for tensor in filter(torch.is_tensor, state.values()):
                tensor.zero_()
        self.scaler.load_state_dict(
            {**self.scaler.state_dict(), "scale": _FIRST_SCALE, "_growth_tracker": 0}
        )

    def _forward(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return self.model(x)
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            return self.model(x)

    def _step(self, batch: Tensor, controls: Sequence[Controls]) -> Tensor:
        (now,) = controls
        if self.rate is not None:
            loss = self._run(self._whole_step, batch, now.rate)
            if self.sampling:
                self.gradients = self.probe.gradients()
            return loss
        loss = self._run(self._backward, batch, 0.0) if self.graph else self._backward(batch)
        self.scaler.unscale_(self.optimizer)
        self._update(now, lambda: self.scaler.step(self.optimizer))
        self.scaler.update()
        return loss

    def _whole_step(self, batch: Tensor, rate: Tensor) -> Tensor:
        assert self.rate is not None
        self.rate.copy_(rate)
        loss = self._backward(batch)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _backward(self, batch: Tensor, _: Tensor | None = None) -> Tensor:
        x, y = self._batch(batch)
        self.optimizer.zero_grad()
        loss = example_losses(self._forward(x), y).mean()
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _predict(self, x: Tensor) -> Tensor:
        return self._forward(x)[None]
