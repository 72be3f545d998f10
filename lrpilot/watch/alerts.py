"""Signs that a run is going wrong, each with what to do about it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from lrpilot.control.driver import EpisodeDriver
from lrpilot.control.level import LevelRule

_BOUND_DECISIONS, _STILL_DECISIONS, _BACK_OFFS, _WAITED_STEPS = 3, 6, 3, 200
_RESCALE = " This run does not adapt to the loss's unit: scale the loss to be of order 1."


@dataclass
class Alerts:
    still: int = 0  # decisions in a row since which no sampled weight with a gradient has moved

    def after_reading(self, driver: EpisodeDriver) -> None:
        if isinstance(rule := driver.rule, LevelRule) and rule.motion.seen is not None:
            assert rule.motion.previous_move is not None
            self.still = 0 if rule.motion.previous_move[rule.motion.seen].any() else self.still + 1

    def messages(self, driver: EpisodeDriver) -> Iterator[str]:
        """They hold no figure that changes, so that each can be given once."""
        rule, (low, high) = driver.rule, driver.rule.bounds
        unit_matters = not (getattr(rule, "adaptive", True) or getattr(rule, "probes", False))
        rescale = _RESCALE * unit_matters
        # A run of NaN backs off at every other step, so its history is not read in full each time.
        entries = driver.history if driver.history[-1]["reason"] == "decision" else []
        levels = [entry["level"] for entry in entries if entry["reason"] == "decision"]
        back_offs = (entry for entry in reversed(driver.history) if entry["reason"] == "back-off")
        if len(recent := levels[-_BOUND_DECISIONS:]) == _BOUND_DECISIONS:
            if min(recent) > high / 2:
                yield (
                    "lrpilot's level sits at its upper bound: the steps still look too small. If "
                    "the targets are large, standardise them. If only a few weights learn, pass "
                    f"max_lr.{rescale}"
                )
            if max(recent) < 2 * low:
                yield (
                    "lrpilot's level sits at its lower bound: the steps still look too large. "
                    f"Check the loss and the gradients for inf and NaN.{rescale}"
                )
        if self.still >= _STILL_DECISIONS:
            yield (
                "lrpilot sees weights that do not move, so it cannot judge the rate and may raise "
                "it too far. If only a few rows of a table learn, make those a parameter of their "
                f"own, or pass max_lr. Keep the weights in float32.{rescale}"
            )
        if rule.timetable.waited > min(_WAITED_STEPS, rule.total_steps / 2):
            yield (
                "lrpilot is waiting for a gradient, and the weights do not move. Unless the loss "
                "is meant to be off, check that backward() comes before optimizer.step() and "
                "zero_grad() does not, and that the optimizer holds this model's weights."
            )
        if len(list(itertools.islice(back_offs, _BACK_OFFS))) == _BACK_OFFS:
            yield (
                "lrpilot has backed off repeatedly, because the loss keeps blowing up. Check the "
                "data for NaN, standardise the inputs and targets, clip the gradients or pass "
                f"max_lr. If the loss jumps by design, pass back_off=False.{rescale}"
            )
