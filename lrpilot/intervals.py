"""95% intervals over paired seeds."""

import math
import statistics
from collections.abc import Sequence


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its interval by Student's t."""
    from scipy.special import stdtrit

    if len(values) == 1:
        return values[0], None
    t = float(stdtrit(len(values) - 1, 0.975))
    return statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def paired_ratio(
    losses: Sequence[float | None], others: Sequence[float | None]
) -> tuple[float | None, list[float] | None]:
    """The geometric mean of the ratios, and its interval. None unless all losses are above 0."""
    pairs = list(zip(losses, others, strict=True))
    logs = [math.log(a / b) for a, b in pairs if a and b and a > 0 and b > 0]
    if not pairs or len(logs) < len(pairs):
        return None, None
    mean, margin = mean_and_margin(logs)
    interval = None if margin is None else [math.exp(mean - margin), math.exp(mean + margin)]
    return math.exp(mean), interval
