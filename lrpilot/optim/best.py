"""For `keep_best`: a copy of the model as it was when it validated best."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lrpilot.optim.shards import is_sharded


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().to(value.device if is_sharded(value) else "cpu", copy=True)


@dataclass
class BestWeights:
    step: int = 0
    loss: float = math.inf
    weights: dict[str, Any] = field(default_factory=dict)  # the model's `state_dict`
    misses: int = 0  # validations since
    validated_at: int = 0  # the step of the latest validation
    interval: int = 0  # steps between the latest two

    def fits(self, model: nn.Module) -> bool:
        """`torch.nn.utils.prune` renames weights, and a model may grow."""
        now = model.state_dict()
        return bool(self.weights) and all(
            name in now and getattr(old, "shape", None) == getattr(now[name], "shape", None)
            for name, old in self.weights.items()
        )

    def validate(self, model: nn.Module, step: int, loss: float) -> None:
        self.interval, self.validated_at = step - self.validated_at or self.interval, step
        if math.isfinite(loss) and (loss <= self.loss or not self.fits(model)):
            self.step, self.loss, self.misses = step, loss, 0
            self.weights = {name: _copy(value) for name, value in model.state_dict().items()}
        else:
            self.misses += 1

    def validation_is_due(self, step: int) -> bool:
        return step - self.validated_at == self.interval

    def beats_weights_at(self, step: int) -> bool:
        """Nobody may have scored those, and one miss may be the noise of a rate that was high."""
        since = (step - self.validated_at) / max(1, step)
        return bool(self.weights) and (self.misses > 1 or (self.misses > 0 and since < 0.05))
