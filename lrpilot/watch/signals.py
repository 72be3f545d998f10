"""Collects what each step shows, and brings it to the host without stalling the device."""

import functools
import inspect
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrpilot.control.guards import Signals
from lrpilot.control.overfitting import VALIDATIONS

# A GPU's loss is read this many steps later, when its copy has long arrived. The lag is fixed, and
# not "whenever it is ready", so that all ranks and all repeats act on the same step.
_LAG = 3
_CPU = torch.device("cpu")


def mean_of(loss: Any) -> Tensor:
    """A copy in float32, whatever the default type."""
    if not isinstance(loss, Tensor):
        return torch.tensor(loss, dtype=torch.float32, device="cpu").mean()
    return _local(loss.detach()).float().mean()


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


@functools.cache
def _constant(device: torch.device, *values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def row_of(loss: Tensor | None, step: Tensor | None, clipping: Tensor | None) -> Tensor:
    """A step's numbers in a form that can be summed over the ranks. `signals_of` reads it.

    `step` holds the drop and the slope, and `clipping` is from `ClippingMeter.take`.
    """
    device = next((x.device for x in (step, clipping, loss) if x is not None), _CPU)
    one, none = _constant(device, 1.0), _constant(device, 0.0, 0.0)
    parts = [none] if loss is None else [loss.view(1), one]
    parts += [none, none[:1]] if step is None else [step, one]
    parts += [none if clipping is None else clipping]
    return torch.cat([x.to(device, non_blocking=device != _CPU) for x in parts])


def signals_of(row: list[float]) -> Signals:
    loss, loss_count, drop, slope, step_count, unclipped, clipped = row
    return Signals(
        loss / loss_count if loss_count else None,
        drop / step_count if step_count else None,
        slope / step_count if step_count else None,
        unclipped / clipped if 0 < unclipped < torch.inf and 0 < clipped < torch.inf else None,
    )


class SignalQueue:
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
        if len(losses) > 1:
            return sum(losses[1:], losses[0]) / len(losses)
        return losses[0] if losses else None

    def take_validations(self) -> list[float]:
        losses, self.validations = self.validations, []
        return losses

    def push(self, row: Tensor) -> None:
        arrived = None
        if row.is_cuda:
            stream = torch.cuda.current_stream(row.device)
            self.lag, arrived, row = _LAG, torch.cuda.Event(), row.to("cpu", non_blocking=True)
            arrived.record(stream)
        self.waiting.append((row.cpu(), arrived))

    def pop(self, everything: bool) -> list[Signals]:
        count = len(self.waiting) - (0 if everything else self.lag)
        return [signals_of(_read(*self.waiting.popleft())) for _ in range(count)]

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


def _calling_scaler() -> GradScaler | None:
    """The one whose `step` has called ours. PyTorch has no way to ask an optimizer for it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class ClippingMeter:
    """Measures how far the loop scales the gradient down between `backward()` and `step()`.

    A predicted drop needs the loss's own gradient, and `clip_grad_norm_` may leave a hundredth of
    it. That scales all weights alike, so a hook on the smallest one shows the factor.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.weight = optimizer, Tensor()
        self.unclipped: Tensor | None = None
        self.backward_passes = 0  # since the last step
        self._counts: list[int] = []  # of the last two steps
        self._in_graph = False
        self._unhook: Any = tuple
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unhook": tuple}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook()

    def _watch(self) -> None:
        """Move the hook to the smallest weight that learns."""
        groups = self.optimizer.param_groups
        weights = [w for g in groups for w in g["params"] if w.requires_grad and not is_lazy(w)]
        weights = [w for w in weights if w.grad is not None] or weights
        dense = [w for w in weights if w.grad is None or w.grad.layout == torch.strided]
        self.weight = min(dense, key=lambda weight: weight.numel() or torch.inf, default=Tensor())
        self._hook()

    def _hook(self) -> None:
        me = weakref.ref(self)

        def note(weight: Any) -> None:
            if (meter := me()) is not None and getattr(weight.grad, "layout", 0) == torch.strided:
                meter.unclipped = _local(weight.grad.detach()).clone()
                meter.backward_passes += 1
                meter._in_graph |= weight.is_cuda and torch.cuda.is_current_stream_capturing()

        self._unhook()
        if self.weight.requires_grad and self.weight.is_leaf:
            handle = self.weight.register_post_accumulate_grad_hook(note)
            self._unhook = weakref.finalize(self, handle.remove)

    @property
    def accumulation(self) -> int:
        """Backward passes in a step. One that `GradScaler` skipped adds its own to the next."""
        return min(self._counts, default=1)

    def take(self) -> Tensor | None:
        """Within `step`: two numbers whose ratio, once each is summed over ranks, is the factor.

        DDP averages the gradient after the hook has run, and FSDP2 shards it. The sums suit both.
        """
        before, after = self.unclipped, self.weight.grad
        self.unclipped = before if self._in_graph else None
        self._counts, self.backward_passes = [*self._counts[-1:], self.backward_passes or 1], 0
        if before is None or after is None:
            self._watch()
            return None
        pair = torch.stack([before, _local(after.detach()).to(before)]).reshape(2, -1).real.float()
        if (scaler := _calling_scaler()) is not None:
            pair[0] /= scaler.scale(pair.new_ones(()))
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            pair[1] /= scale.to(pair.device)  # a fused optimizer has yet to unscale it
        return pair.mv(pair[1])  # before . after, and after . after: a least-squares fit
