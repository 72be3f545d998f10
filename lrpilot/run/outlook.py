"""Would more episodes pay? Judged from a run's records, at no further cost.

A return is the fall in the log of the loss, so a gain in it reads as a share of the loss.
"""

import math
from typing import NamedTuple

import numpy as np

from lrpilot.envs import PILOT
from lrpilot.run.records import Records

_FEWEST_RECORDS, _FEWEST_TESTS = 8, 4  # in the stretch that is judged
_WORTH = 0.01  # the least that as many episodes again should gain


class Trend(NamedTuple):
    """The gain an episode of late, and half the width of its 95% interval."""

    gain: float
    margin: float
    source: str

    def outcome(self, episodes: int) -> str:
        if (self.gain + self.margin) * episodes < _WORTH:
            return "level"
        return "gaining" if self.gain > self.margin else "unclear"

    def __str__(self) -> str:
        """Of a trend that is gaining."""
        low, high = _percent(self.gain - self.margin), _percent(self.gain + self.margin)
        return f"{_percent(self.gain)} per 100 episodes ({low} to {high}, judging by {self.source})"


def _percent(gain: float) -> str:
    """The share of the loss that 100 episodes remove."""
    return f"{float(f'{-100 * math.expm1(-100 * gain):.2g}'):g}%"


def _margin(error: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975) * error)


def _table(records: Records, key: str) -> np.ndarray:
    """[3, records]: the episodes so far, the value, and the updates that it is the mean of."""
    having = [r for r in records if isinstance(r.get(key), int | float)]
    rows = sorted((r["episodes"], r[key], r.get("count", 1)) for r in having)
    return np.array(rows, dtype=float).reshape(-1, 3).T


def gain_curve(updates: Records) -> tuple[np.ndarray, np.ndarray]:
    """Episodes, and the return that the updates are estimated to have gained by then."""
    episodes, rates, counts = _table(updates, "gain_rate")
    return episodes, np.cumsum(rates * counts)


def by_updates(updates: Records) -> Trend | None:
    """From the last third."""
    table = _table(updates, "gain_rate")
    first = 2 * table.shape[1] // 3
    episodes, rates, counts = table[:, first:]
    if len(rates) < _FEWEST_RECORDS or (since := table[0, first - 1]) == episodes[-1]:
        return None
    mean, freedom = np.average(rates, weights=counts), len(rates) - 1
    error = np.sqrt(counts @ (rates - mean) ** 2 / freedom / counts.sum())
    an_episode = counts.sum() / (episodes[-1] - since)
    margin = _margin(error * an_episode, freedom)
    return Trend(float(mean * an_episode), margin, "the training episodes")


def by_tests(tests: Records) -> Trend | None:
    """The slope of the last half of the scores."""
    table = _table(tests, "reward_mean")
    episodes, scores, _ = table[:, table.shape[1] // 2 :]
    if len(set(episodes)) < _FEWEST_TESTS:
        return None
    (slope, _), covariance = np.polyfit(episodes, scores, 1, cov=True)
    margin = _margin(np.sqrt(covariance[0, 0]), len(scores) - 2)
    return Trend(float(slope), margin, "the tests")


def outlook(kinds: dict[str, Records]) -> dict[str, str] | None:
    """The `outcome` is gaining, level or unclear. None where a return is no log of a loss."""
    if kinds["start"][-1].get("settings", {}).get("env") != PILOT or not kinds["update"]:
        return None
    episodes = max(record["episodes"] for record in kinds["update"])
    trends = [trend for trend in (by_updates(kinds["update"]), by_tests(kinds["test"])) if trend]
    clear = [trend for trend in trends if trend.outcome(episodes) != "unclear"]
    outcomes = {trend.outcome(episodes) for trend in clear}
    outcome = next(iter(outcomes)) if len(outcomes) == 1 else "unclear"
    if outcome == "gaining":
        figures = ", or ".join(map(str, clear))
        message = f"More episodes should pay: the results are still improving, by about {figures}."
    elif outcome == "level":
        falling = all(trend.gain + trend.margin < 0 for trend in clear)
        state = "been getting worse" if falling else "levelled off"
        message = f"More episodes are unlikely to pay: the results have {state}."
    elif outcomes:
        message = "It is unclear whether more episodes would pay: training and tests disagree."
    else:
        message = "The run is too short to say whether more episodes would pay."
    return {"outcome": outcome, "message": message}
