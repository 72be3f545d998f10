"""Collects a loop's losses and measures, and brings them to the host without stalling the device."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lrpilot.control.band import Measure
from lrpilot.control.driver import VALIDATIONS
from lrpilot.optim.shards import local_part

# A GPU's loss is read this many steps later, when its copy has long arrived. The lag is fixed, and
# not "whenever it is ready", so that all ranks and all repeats act on the same step.
LAG = 3


def mean_of(loss: Tensor | float) -> Tensor:
    """A copy in float32, whatever the default type."""
    value = local_part(loss.detach()) if isinstance(loss, Tensor) else loss
    return torch.as_tensor(value, dtype=torch.float32).mean()


def row_of(loss: Tensor | None, step: Tensor | None, clipping: Tensor | None) -> Tensor:
    """A step's numbers in a form that can be summed over the ranks. `measure_of` reads it.

    `step` holds the drop and the slope, and `clipping` is from `ClippingMeter.take`.
    """
    parts = [part for part in (step, clipping, loss) if part is not None]
    device = parts[0].device if parts else "cpu"
    row = torch.zeros(7, dtype=torch.float32, device=device)
    if loss is not None:
        row[:1].copy_(loss, non_blocking=not row.is_cpu)
        row[1] = 1
    if step is not None:
        row[2:4], row[4] = step, 1
    if clipping is not None:
        row[5:].copy_(clipping, non_blocking=not row.is_cpu)
    return row


def measure_of(row: list[float]) -> Measure:
    loss, losses, drop, slope, steps, unclipped, clipped = row
    return Measure(
        loss / losses if losses else None,
        *((drop / steps, slope / steps) if steps else (None, None)),
        unclipped / clipped if 0 < unclipped < torch.inf and 0 < clipped < torch.inf else None,
    )


class Losses:
    def __init__(self) -> None:
        self.observed: list[Tensor] = []  # for the step under way
        self.divided = False  # whether those end in a division, as `loss / accumulation` does
        self.validations: list[float] = []  # since the last decision
        self.waiting: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self.lag = 0

    def observe(self, loss: Tensor | float, negated: bool) -> None:
        self.observed.append(-mean_of(loss) if negated else mean_of(loss))
        self.divided = type(getattr(loss, "grad_fn", None)).__name__.startswith("DivBackward")

    def observe_validation(self, loss: float) -> None:
        self.validations = [*self.validations, loss][-VALIDATIONS:]

    def take_mean(self) -> Tensor | None:
        losses, self.observed = self.observed, []
        return sum(losses[1:], losses[0]) / len(losses) if losses else None

    def take_validations(self) -> list[float]:
        losses, self.validations = self.validations, []
        return losses

    def push(self, row: Tensor) -> None:
        arrived = None
        if row.is_cuda:
            stream = torch.cuda.current_stream(row.device)
            self.lag, arrived, row = LAG, torch.cuda.Event(), row.to("cpu", non_blocking=True)
            arrived.record(stream)
        self.waiting.append((row.cpu(), arrived))

    def pop(self, everything: bool) -> list[Measure]:
        count = len(self.waiting) - (0 if everything else self.lag)
        return [measure_of(_read(*self.waiting.popleft())) for _ in range(count)]

    def state(self) -> dict[str, Any]:
        return {
            "queued_rows": [_read(*entry) for entry in self.waiting],
            "observed_losses": [float(loss) for loss in self.observed],
            "new_validations": list(self.validations),
        }

    def load(self, state: dict[str, Any]) -> None:
        queued = torch.tensor(state.get("queued_rows", []), dtype=torch.float64, device="cpu")
        self.waiting, self.lag = deque((row, None) for row in queued), 0
        observed = state.get("observed_losses", [])
        self.observed = list(torch.tensor(observed, dtype=torch.float32, device="cpu"))
        self.validations = list(state.get("new_validations", []))


def _read(row: Tensor, arrived: torch.cuda.Event | None) -> list[float]:
    if arrived is not None and not arrived.query():
        arrived.synchronize()
    return row.tolist()
