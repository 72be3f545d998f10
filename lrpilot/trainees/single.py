"""One trainee: any module, with a stock optimizer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lrpilot.control.features import network_features
from lrpilot.control.probe import Probe, choose_coordinates
from lrpilot.fast import SmallMapConv, accelerate
from lrpilot.trainees.base import Trainees
from lrpilot.trainees.examples import example_losses
from lrpilot.trainees.task import PrivateRandomness, Task

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 1024.0


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class Trainee(Trainees):
    def __init__(self, task: Task, seed: int, fast: bool = True, precision: str = "auto") -> None:
        super().__init__(task, [seed], graph=fast)
        self.model = task.new_model(seed)
        self.randomness = PrivateRandomness(self.device, seed + 1)
        self.dtype = autocast_dtype(precision, self.device)
        scaled = self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, _FIRST_SCALE, enabled=scaled)

        # Coordinates are chosen on the stock model, so that both forms give the same features.
        shapes = {name: p.shape for name, p in self.model.named_parameters() if p.requires_grad}
        picks, self.stands_for = choose_coordinates(list(shapes.values()))
        self.network = network_features(list(shapes.values()))
        if fast:
            example = task.data.train.batch(torch.arange(2, device=self.device))[0]
            decays = task.optimizer.weight_decay > 0
            self.model = accelerate(self.model, example, weight_decay=decays)
        names = list(shapes)
        self.probe = Probe([self._locate(names[position], index) for position, index in picks])
        self.output_name = names[picks[-1][0]].rpartition(".")

        extra: dict[str, Any] = {"fused": True} if fast else {}
        self.rate = torch.zeros((), device=self.device) if fast and self.on_cuda else None
        if self.rate is not None and task.optimizer.adaptive:
            extra["capturable"] = True
        rate = 0.0 if self.rate is None else self.rate
        self.optimizer = task.optimizer.build(self.model.parameters(), rate, **extra)
        if fast and not task.optimizer.adaptive:
            # Fused SGD leaves these undefined when the scaler skips its first step.
            for p in self.model.parameters():
                self.optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)

    def _locate(self, name: str, index: Tensor) -> tuple[Tensor, Tensor]:
        path, _, attribute = name.rpartition(".")
        owner = self.model.get_submodule(path)
        if isinstance(owner, SmallMapConv) and attribute == "weight":
            return owner.live, owner.locate(index)
        return getattr(owner, attribute), index

    def state_dict(self, row: int = 0) -> dict[str, Tensor]:
        return self.model.state_dict()

    def output_weight(self) -> Tensor:
        path, _, attribute = self.output_name
        return getattr(self.model.get_submodule(path), attribute).detach().reshape(1, -1)

    def _load(self, row: int, seed: int) -> None:
        self.model.load_state_dict(self.task.new_model(seed).state_dict())
        self.randomness = PrivateRandomness(self.device, seed + 1)
        for state in self.optimizer.state.values():
            for tensor in filter(torch.is_tensor, state.values()):
                tensor.zero_()
        self.scaler.load_state_dict(
            {**self.scaler.state_dict(), "scale": _FIRST_SCALE, "_growth_tracker": 0}
        )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with super()._running(), self.randomness.active():
            yield

    def _forward(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return self.model(x)
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            return self.model(x)

    def _step(self, batch: Tensor, rates: Tensor) -> Tensor:
        if self.rate is None:
            self.optimizer.param_groups[0]["lr"] = rates.tolist()[0]
        else:
            self.rate.copy_(rates[0])
        x, y = self._batch(batch)
        self.optimizer.zero_grad()
        loss = example_losses(self._forward(x), y).mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def _predict(self, x: Tensor) -> Tensor:
        self.model.eval()
        try:
            return self._forward(x)[None]
        finally:
            self.model.train()

    def _weights(self) -> Tensor:
        return self.probe.weights()[None]

    def _gradients(self) -> Tensor:
        return self.probe.gradients()[None]
