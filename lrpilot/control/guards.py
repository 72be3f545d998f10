"""Where the guards overrule a decision of a controller with all controls."""

import math
from typing import Any

from lrpilot.control.all_controls import AllControlsRule
from lrpilot.control.step_size import PROBE, StepGauge


def guarded(
    rule: AllControlsRule, action: Any, gauge: StepGauge | None, brake: float, worsening: bool
) -> tuple[list[float], float, list[str]]:
    """The action, a factor that the level takes at once, and the guards that brought them about.

    `brake` is the ceiling that overfitting has set. A run stored before there were gauges has none.
    """
    ceilings = {"step bound": rule.highest_level(), "overfitting": brake}
    if gauge is not None and (gauge.under_eps or not rule.adaptive):
        steps, peak = rule.next_window()
        ceilings["overshoot"] = gauge.stable_rate(steps) / peak
    lowest, ceiling = min(ceilings.items(), key=lambda item: item[1])

    factor, cause = 1.0, lowest
    if lowest == "overshoot" and ceiling < rule.level:  # a window is too long to wait
        factor = max(ceiling / rule.level, 1 / rule.action_range)
    elif gauge is not None and gauge.probing:
        return rule.capped(action, math.inf), PROBE, []
    elif gauge is not None and (leap := gauge.correct_unit()) > 1:
        factor, cause = leap, "loss unit"
    elif (
        gauge is not None
        and rule.has_climbed
        and not worsening
        and (rule.adaptive or not gauge.burnt)
    ):
        room = min(ceiling, rule.max_lr) / rule.level
        if (leap := min(gauge.leap(rule.level, rule.steps_in_sight), room)) > 2:
            factor, cause = leap, "stall"

    capped = rule.capped(action, ceiling / factor)
    if factor != 1:
        return capped, factor, [cause]
    return capped, factor, [] if capped == rule.capped(action, math.inf) else [lowest]
