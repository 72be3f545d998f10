"""For `keep_best`: ends a run of Pilot on the weights that validated best."""

import copy
import math
import sys
import warnings
from typing import Any

from torch import Tensor, nn

from lrpilot.optim.shards import is_sharded
from lrpilot.watch.ranks import Ranks, is_first

_STORED = "step loss misses validated_at interval awaits_validation ended kept"


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().to(value.device if is_sharded(value) else "cpu", copy=True)


def _fit(weights: dict[str, Any], model: nn.Module) -> bool:
    """`torch.nn.utils.prune` renames weights, and a model may grow."""
    now = model.state_dict()
    return bool(weights) and all(
        name in now and getattr(old, "shape", None) == getattr(now[name], "shape", None)
        for name, old in weights.items()
    )


class BestWeights:
    """Once a run has ended, the weights are the user's, and it leaves them alone."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.sharded = any(map(is_sharded, model.parameters()))
        self.step, self.loss, self.weights = 0, math.inf, dict[str, Any]()
        self.misses = 0  # validations since the best
        self.validated_at = self.interval = 0  # the latest's step, and the steps since the last
        self.awaits_validation = self.ended = False
        self.kept: int | None = None  # the step whose weights the run has ended on

    def after_step(self, step: int, ends: bool) -> None:
        self.awaits_validation, self.ended, self.kept = False, False, None
        if not ends:
            return
        # Replicas could not act together on a validation, since not all of them need call it.
        together = self.sharded or not self.ranks.active
        self.awaits_validation = together and step - self.validated_at == self.interval
        if not self.awaits_validation:
            self.finish(step)
            self.ended = together or self.kept != step

    def validate(self, step: int, loss: float) -> None:
        if self.ended or not step:
            return
        if self.sharded:  # the parts of two steps' weights would not fit together
            loss = sum(losses := self.ranks.gathered(loss)) / len(losses)
        self.interval, self.validated_at = step - self.validated_at or self.interval, step
        self.misses += 1
        if math.isfinite(loss) and (loss <= self.loss or not _fit(self.weights, self.model)):
            self.step, self.loss, self.misses = step, loss, 0
            self.weights = {name: _copy(value) for name, value in self.model.state_dict().items()}
        if self.awaits_validation:
            self.finish(step)

    def finish(self, step: int) -> None:
        """All ranks call it. The best of those that have validated counts for all."""
        if self.ended:
            return
        self.ended, self.awaits_validation, self.kept = True, False, step
        # Nobody may have scored the last weights, and one earlier miss may be a high rate's noise.
        lately = step - self.validated_at < 0.05 * step
        is_better = bool(self.weights) and self.misses > (0 if lately else 1)
        offers = self.ranks.gathered((self.loss, self.step, is_better))
        _, best_step, is_better = offers[rank := offers.index(min(offers))]
        if is_better:
            weights = self.weights if self.sharded else self.ranks.from_rank(rank, self.weights)
            if _fit(weights, self.model):
                self.model.load_state_dict(weights, strict=False)
                self.kept = best_step
            else:
                warnings.warn(
                    f"Pilot ends on its last weights: those of step {best_step:,}, which "
                    "validated best, no longer fit the model's layers.",
                    stacklevel=2,
                )
        if self.kept != step and is_first():
            print(f"Pilot {self.summary()}.", file=sys.stderr)

    def summary(self) -> str:
        if self.kept is None:
            return "will end on the weights that validate best"
        return f"kept the weights of step {self.kept:,}, as keep_best=True asks"

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _STORED.split()}

    def load(self, state: dict[str, Any], weights: dict[str, Any]) -> None:
        """A load may have left the weights out, and then their loss no longer counts."""
        vars(self).update(state, weights=weights)
        if self.step and not weights:
            warnings.warn(
                f"Pilot has not been given the best weights so far, of step {self.step:,}. To "
                "load them from a folder of shards, build it with keep_best=True.",
                stacklevel=2,
            )
        if not (weights and self.step):
            self.step, self.loss, self.misses, self.weights = 0, math.inf, 0, {}
