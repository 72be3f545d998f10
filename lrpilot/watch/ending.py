"""How a run of Pilot ends: on its last weights, or with `keep_best` on those that validated best."""

import dataclasses
import sys
import warnings
from typing import Any

from torch import Tensor, nn

from lrpilot.optim.best import BestWeights
from lrpilot.optim.shards import is_sharded
from lrpilot.watch.ranks import Ranks, is_first


class Ending:
    """Without `best` it does nothing. Once a run has ended, the weights are the user's.

    An integration turns `automatic` off, and calls `finish` when its library has saved all it will.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, best: BestWeights | None) -> None:
        self.model, self.ranks, self.best = model, ranks, best
        self.automatic = True
        self.awaits_validation = self.ended = False
        self.kept: int | None = None  # the step whose weights the run has ended on

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ranks": None}

    @property
    def _sharded(self) -> bool:
        return any(map(is_sharded, self.model.parameters()))

    def after_step(self, step: int, is_last: bool) -> None:
        self.awaits_validation, self.ended, self.kept = False, False, None
        if not (is_last and self.best and self.automatic):
            return
        # Replicas could not act together on that validation, since not all of them need call it.
        together = self._sharded or not self.ranks.active
        self.awaits_validation = together and self.best.validation_is_due(step)
        if not self.awaits_validation:
            self.finish(step)
            self.ended = together or self.kept != step

    def validate(self, step: int, loss: float) -> None:
        if self.best is None or self.ended or not step:
            return
        if self._sharded:  # the parts of two steps' weights would not fit together
            losses = self.ranks.gathered(loss)
            loss = sum(losses) / len(losses)
        self.best.validate(self.model, step, loss)
        if self.awaits_validation:
            self.finish(step)

    def finish(self, step: int) -> None:
        """All ranks call it. The best of those that have validated counts for all."""
        if (best := self.best) is None or self.ended:
            return
        self.ended, self.awaits_validation, self.kept = True, False, step
        offers = self.ranks.gathered((best.loss, best.step, best.beats_weights_at(step)))
        rank = offers.index(min(offers))
        _, best_step, is_better = offers[rank]
        if not is_better:
            return
        weights = best.weights if self._sharded else self.ranks.from_rank(rank, best.weights)
        if not BestWeights(weights=weights).fits(self.model):
            warnings.warn(
                f"Pilot ends on its last weights: those of step {best_step:,}, which validated "
                "best, no longer fit the model's layers.",
                stacklevel=2,
            )
            return
        self.model.load_state_dict(weights, strict=False)
        self.kept = best_step
        if is_first():
            print(f"Pilot {self.summary()[0]}.", file=sys.stderr)

    def summary(self) -> list[str]:
        if self.kept is None:
            return ["will end on the weights that validate best"] * bool(self.best)
        return [f"kept the weights of step {self.kept:,}, as keep_best=True asks"]

    def state(self) -> dict[str, Any]:
        best = self.best and {f.name: getattr(self.best, f.name) for f in dataclasses.fields(self.best)}
        return {"best": best, "ending": [self.awaits_validation, self.ended, self.kept]}

    def load(self, state: dict[str, Any], shards: dict[str, Tensor | None]) -> None:
        """`shards` are the best of the sharded weights, which a load may have left out."""
        self.best = state["best"] and BestWeights(**state["best"])
        self.awaits_validation, self.ended, self.kept = state.get("ending", [False, False, None])
        if self.best and self.best.step:
            weights = self.best.weights | shards
            whole = weights and all(map(is_sharded, shards.values()))
            copies = {k: v.clone() if isinstance(v, Tensor) else v for k, v in weights.items()}
            self.best = dataclasses.replace(self.best, weights=copies) if whole else BestWeights()
