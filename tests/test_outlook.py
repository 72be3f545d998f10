"""Whether more episodes would pay, judged from records with a known gain."""

import collections
import re

import numpy as np
import pytest

from lrpilot.commands.report import page
from lrpilot.run.outlook import by_updates, gain_curve, outlook


def run_of(rates=(), scores=(), counts=None, env="LRPilot-v0"):
    """An update takes two episodes, and a test comes every 50."""
    counts = np.ones(len(rates), int) if counts is None else counts
    rows = zip(2 * np.cumsum(counts), rates, counts, strict=True)
    updates = [{"episodes": int(e), "gain_rate": r, "count": int(n)} for e, r, n in rows]
    tests = [{"episodes": 50 * i, "reward_mean": score} for i, score in enumerate(scores, 1)]
    kinds = {"start": [{"episodes": 0, "settings": {"env": env}}], "test": tests}
    kinds["update"] = updates or [{"episodes": 50 * len(scores), "grad_norm": 1.0}]
    timed = {kind: [r | {"time": r["episodes"]} for r in kinds[kind]] for kind in kinds}
    return collections.defaultdict(list, timed)


def noise(count, size, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


@pytest.mark.parametrize(
    ("run", "outcome", "words"),
    [
        (run_of(4e-4 + noise(90, 1e-5)), "gaining", "improving, by about 2% per 100 episodes"),
        (run_of(np.repeat([4e-3, 0], 45) + noise(90, 1e-4)), "level", "have levelled off"),
        (run_of(noise(90, 1e-2)), "unclear", r"too short to say[^%]*$"),
        (run_of(-1e-2 + noise(90, 1e-4)), "level", r"been getting worse\.$"),
        (run_of(4e-2 + noise(90, 1e-4)), "gaining", "about 86% per"),  # no loss falls by 200%
        (run_of([4e-4] * 9), "unclear", r"too short to say[^%]*$"),
        (run_of(scores=0.01 * np.arange(8) + noise(8, 1e-4)), "gaining", "2%.*the tests"),
        (run_of(4e-4 + noise(200, 1e-5), noise(8, 1e-5)), "unclear", "training and tests disagree"),
    ],
)
def test_the_outlook_goes_by_the_end_of_the_run(run, outcome, words):
    assert outlook(run)["outcome"] == outcome
    assert re.search(words, outlook(run)["message"])


def test_the_interval_covers_the_true_gain_where_records_pool_different_numbers_of_updates():
    covered = 0
    for seed in range(400):
        counts = np.random.default_rng([seed, 1]).integers(1, 9, 30)
        rates = 2e-4 + noise(30, 1e-3, seed) / np.sqrt(counts)
        trend = by_updates(run_of(rates, counts=counts)["update"])
        covered += abs(trend.gain - 1e-4) < trend.margin
    assert covered / 400 == pytest.approx(0.95, abs=0.03)
    assert gain_curve(run_of([0.1, 0.2], counts=[3, 1])["update"])[1] == pytest.approx([0.3, 0.5])


def test_the_report_draws_it_and_other_environments_have_none():
    text = page(run_of(4e-4 + noise(90, 1e-5)))
    assert ("improving, by about 2%" in text, "Would more episodes pay?" in text) == (True, True)
    assert outlook(run_of(scores=range(9), env="CartPole-v1")) is None
