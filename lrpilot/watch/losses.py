"""Collects a loop's losses, and brings them to the host without stalling the device."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lrpilot.control.driver import VALIDATIONS
from lrpilot.optim.shards import local_part

# A GPU's loss is read this many steps later, when its copy has long arrived. The lag is fixed, and
# not "whenever it is ready", so that all ranks and all repeats act on the same step.
_LAG = 3


def mean_of(loss: Tensor | float) -> Tensor:
    """A copy in float32, whatever the default type."""
    value = local_part(loss.detach()) if isinstance(loss, Tensor) else loss
    return torch.as_tensor(value, dtype=torch.float32).mean()


class Losses:
    def __init__(self) -> None:
        self.observed: list[Tensor] = []  # for the step under way
        self.validations: list[float] = []  # since the last decision
        self.waiting: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self.lag = 0

    def observe(self, loss: Tensor | float, negated: bool) -> None:
        self.observed.append(-mean_of(loss) if negated else mean_of(loss))

    def observe_validation(self, loss: Tensor | float) -> None:
        self.validations = [*self.validations, float(mean_of(loss))][-VALIDATIONS:]

    def take_mean(self) -> Tensor | None:
        losses, self.observed = self.observed, []
        return sum(losses[1:], losses[0]) / len(losses) if losses else None

    def take_validations(self) -> list[float]:
        losses, self.validations = self.validations, []
        return losses

    def push(self, loss: Tensor) -> None:
        """A loss, or a sum of losses and their count. A count of 0 gives no loss."""
        arrived = None
        if loss.is_cuda:
            stream = torch.cuda.current_stream(loss.device)
            self.lag, arrived, loss = _LAG, torch.cuda.Event(), loss.to("cpu", non_blocking=True)
            arrived.record(stream)
        self.waiting.append((loss.cpu(), arrived))

    def pop(self, everything: bool) -> list[float]:
        count = len(self.waiting) - (0 if everything else self.lag)
        return [loss for _ in range(count) for loss in _read(*self.waiting.popleft())]

    def state(self) -> dict[str, Any]:
        return {
            "queued_losses": [loss for entry in self.waiting for loss in _read(*entry)],
            "observed_losses": [float(loss) for loss in self.observed],
            "new_validations": list(self.validations),
        }

    def load(self, state: dict[str, Any]) -> None:
        queued = torch.tensor(state["queued_losses"], dtype=torch.float64, device="cpu")
        self.waiting, self.lag = deque((loss, None) for loss in queued), 0
        observed = state.get("observed_losses", [])
        self.observed = list(torch.tensor(observed, dtype=torch.float32, device="cpu"))
        self.validations = list(state.get("new_validations", []))


def _read(loss: Tensor, arrived: torch.cuda.Event | None) -> list[float]:
    if arrived is not None and not arrived.query():
        arrived.synchronize()
    total, count = loss.numpy().tolist() if loss.dim() else (float(loss.numpy()), 1)
    return [total / count] if count else []
