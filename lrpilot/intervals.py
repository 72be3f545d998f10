"""95% intervals over paired seeds, and which of two entrants they favour."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Scores = Sequence[float | None]  # one a seed; None where the run diverged
_CHANCE = 0.02  # of each false alarm that does not come from an interval
_TOLERATED = 1 / 8  # of the seeds: how many more than the loser a winner may diverge on


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its interval by Student's t."""
    from scipy.special import stdtrit

    if len(values) == 1:
        return values[0], None
    t = float(stdtrit(len(values) - 1, 0.975))
    return statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def paired_ratio(losses: Scores, others: Scores) -> tuple[float | None, list[float] | None]:
    """The geometric mean of the ratios, and its interval. None unless all losses are above 0."""
    result = compare_paired(losses, others)
    whole = result.ratio is not None and result.pairs == len(losses)
    return (result.ratio, result.interval) if whole else (None, None)


@dataclass(frozen=True)
class Paired:
    """Ours against theirs. The figures are of the `pairs` seeds on which neither diverged.

    Losses above 0 have a `ratio`, and all other scores a `difference`. `interval` belongs to
    whichever is there, and is None where the seeds show no spread to estimate it from.
    """

    outcome: str  # "better", "worse" or "unclear"
    ratio: float | None
    difference: float | None
    interval: list[float] | None
    pairs: int
    diverged: tuple[int, int]
    same_run: bool  # several seeds were played, and they all gave one result

    def __str__(self) -> str:
        if not self.pairs:
            return ""
        ends = self.interval or []
        if self.ratio is not None and 0.1 <= self.ratio < 10:
            form = f"{{:.{digits_for(ends, 4) - 1}f}}"
        else:
            form = f"{{:{'+' * (self.ratio is None)}.{digits_for(ends, 3)}g}}"
        text = form.format(self.difference if self.ratio is None else self.ratio)
        return text + (f" ({form} to {form})".format(*self.interval) if self.interval else "")


def digits_for(values: Sequence[float], least: int) -> int:
    """The significant digits that show the values' spread, as far as float32 has them."""
    if len(set(values)) < 2:
        return least
    needed = math.ceil(math.log10(max(map(abs, values)) / (max(values) - min(values)))) + 1
    return max(least, min(needed, 7))


def compare_paired(ours: Scores, theirs: Scores, maximize: bool = False) -> Paired:
    """Between equal entrants, each of "better" and "worse" comes by chance at most 5% of the time.

    The scores of the seeds that both finished are one piece of evidence, and the numbers of
    diverged seeds another. Either can decide, unless the other speaks against it.
    """
    seeds = [(_finite(a), _finite(b)) for a, b in zip(ours, theirs, strict=True)]
    pairs = [(a, b) for a, b in seeds if a is not None and b is not None]
    diverged = sum(a is None for a, _ in seeds), sum(b is None for _, b in seeds)
    same_run = len(pairs) == len(seeds) > 1 and all(map(_alike, zip(*pairs, strict=True)))
    ratio = difference = interval = None
    by_score = 0
    if pairs:
        relative = not maximize and min(map(min, pairs)) > 0
        gaps = [math.log(a / b) if relative else a - b for a, b in pairs]
        mean, margin = mean_and_margin(gaps)
        ratio, difference = (math.exp(mean), None) if relative else (None, mean)
        if same_run or margin is None:
            clear = False
        elif _alike([a - b for a, b in pairs]):  # as coarse scores can be: only the signs tell
            clear = 0.5 ** len(pairs) <= _CHANCE
        else:
            clear, ends = abs(mean) > margin, [mean - margin, mean + margin]
            interval = [math.exp(min(end, 700)) for end in ends] if relative else ends
        by_score = clear * _sign(mean if maximize else -mean)

    spared = diverged[1] - diverged[0]
    if _beyond_chance(abs(spared), len(seeds)):
        lead = _sign(_sign(spared) + by_score)
    else:
        lead = by_score * (-by_score * spared <= _TOLERATED * len(seeds))
    outcome = ("worse", "unclear", "better")[lead + 1]
    return Paired(outcome, ratio, difference, interval, len(pairs), diverged, same_run)


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


def _sign(value: float) -> int:
    return int(value > 0) - int(value < 0)


def _alike(values: Sequence[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-6)


def _beyond_chance(lead: int, seeds: int) -> bool:
    """Whether one of two equal entrants would hardly diverge on `lead` more seeds than the other.

    That is likeliest where each diverges half of the time, and the lead is then a centred binomial.
    """
    from scipy.special import bdtrc

    return lead > 0 and bool(bdtrc(seeds + lead - 1, 2 * seeds, 0.5) <= _CHANCE)
