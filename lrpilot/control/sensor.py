"""Watches an optimizer from outside: counts its real steps, and samples the ones asked for."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.control.groups import innermost
from lrpilot.control.probe import Probe, probe_groups
from lrpilot.control.rules import Reading


class Sensor:
    def __init__(self, optimizer: Optimizer, groups: int) -> None:
        """It samples the first `groups` groups: later ones would change what the features mean."""
        self.optimizer, self.groups = innermost(optimizer), groups
        self.steps, self.armed = 0, False
        self.probe: Probe | None = None
        self.before: Tensor | None = None
        self.gradients: Tensor | None = None
        # A replayed CUDA graph calls no hook. It needs a tensor rate, so with one, and until an
        # eager step is seen, every call of the scheduler is trusted to follow a step.
        self.blind = torch.is_tensor(self.optimizer.param_groups[0]["lr"])
        self._probe().weights()  # sends the indices to the device now, and not mid-run
        self._hook()

    def _hook(self) -> None:
        me = weakref.ref(self)  # a discarded scheduler must not live on in its optimizer

        def before(*_: Any) -> None:
            if (sensor := me()) is not None:
                sensor._starting()

        def after(*_: Any) -> None:
            if (sensor := me()) is not None:
                sensor._stepped()

        for handle in (
            self.optimizer.register_step_pre_hook(before),
            self.optimizer.register_step_post_hook(after),
        ):
            weakref.finalize(self, handle.remove)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._hook()

    def _starting(self) -> None:
        if self.armed and not _capturing():  # again: weights may have been loaded since
            self.arm(True)

    def _stepped(self) -> None:
        self.blind = _capturing()
        if not self.blind:
            self.steps += 1
            if self.armed:  # now, because many loops zero the gradients before the scheduler's turn
                self.gradients = self._probe().gradients()

    def take_steps(self) -> int:
        """How many steps the optimizer has taken since the last call."""
        steps, self.steps = max(self.steps, self.blind), 0
        return int(steps)

    def arm(self, armed: bool) -> None:
        """Say whether the next step is to be sampled."""
        self.armed, self.gradients = armed, None
        self.before = self._probe().weights() if armed else None

    def _probe(self) -> Probe:
        groups = self.optimizer.param_groups[: self.groups]
        first = next(p for group in groups for p in group["params"])
        # Accelerate swaps the parameters of a model that it moves.
        if self.probe is None or first is not self.first:
            self.probe, self.plan = probe_groups(groups)
            self.first: Tensor = first
        return self.probe

    def sample(self) -> np.ndarray:
        """See `Reading.sample`. This waits for the device."""
        probe = self._probe()
        after = probe.weights()
        before = after if self.before is None else self.before.to(after.device)
        gradients = probe.gradients() if self.gradients is None else self.gradients
        return torch.stack([before, after, gradients]).cpu().numpy()

    def reading(self) -> Reading:
        return self.plan.reading(self.sample())

    def output_weight(self) -> np.ndarray:
        last_matrix = self._probe().tensors[self.plan.output_row]
        return last_matrix.detach().float().flatten().cpu().numpy()


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
