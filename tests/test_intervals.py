"""The paired comparison: its false alarms and its power, by seeded simulation."""

import math
from collections import Counter

import numpy as np
import pytest

from lrpilot.intervals import compare_paired

NOISES = {
    "normal": lambda rng, size: np.exp(rng.normal(0, 0.05, size)),
    "heavy tails": lambda rng, size: np.exp(0.05 * rng.standard_t(2, size).clip(-99, 99)),
    "skewed": lambda rng, size: 1 + rng.exponential(0.3, size),
    "two basins": lambda rng, size: rng.normal(1, 0.01, size) + (rng.random(size) < 0.3),
    "coarse": lambda rng, size: rng.integers(88, 91, size) / 100,
    "about zero": lambda rng, size: rng.normal(0, 1, size),
}


def shares(noise, seeds, diverging, gain=1.0, trials=1000):
    rng = np.random.default_rng(seeds)
    scores = NOISES[noise](rng, (trials, 2, seeds)) * [[gain], [1]]
    scores[rng.random(scores.shape) < np.reshape(diverging, (-1, 1))] = math.nan
    counts = Counter(compare_paired(*trial).outcome for trial in scores.tolist())
    return counts["better"] / trials, counts["worse"] / trials


@pytest.mark.parametrize("noise", NOISES)
def test_equal_entrants_are_told_apart_at_most_one_time_in_twenty(noise):
    for seeds in (3, 5, 16):
        for diverging in (0, 0.1, 0.5):
            assert max(shares(noise, seeds, diverging)) <= 0.05, (seeds, diverging)


@pytest.mark.parametrize(
    ("seeds", "diverging", "gain", "least"),
    [(5, 0, 0.85, 0.9), (16, 0, 0.93, 0.9), (16, 0.05, 0.9, 0.9), (16, (0, 0.7), 1.0, 0.9)],
)
def test_a_real_gain_is_found(seeds, diverging, gain, least):
    assert shares("normal", seeds, diverging, gain, trials=300)[0] >= least


START = [1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("ours", "theirs", "outcome"),
    [
        ([0.9, 1.81, 2.69], START, "better"),
        ([0.9, 2.1, 2.8], START, "unclear"),
        ([-1.0, 0.01, 1.02], START, "better"),
        ([0.5, 1.0, None], START, "unclear"),
        ([None] * 3, START, "worse"),
        ([None] * 3, [None] * 3, "unclear"),
        ([2.0] * 16, [1.0] * 15 + [None], "worse"),
        ([2.0] * 16, [1.0] * 8 + [None] * 8, "unclear"),
        ([0.99] * 13 + [None] * 3, [1.0] * 16, "unclear"),
    ],
)
def test_outcomes_and_their_mirror_images(ours, theirs, outcome):
    assert compare_paired(ours, theirs).outcome == outcome
    mirrored = {"better": "worse", "worse": "better"}.get(outcome, outcome)
    assert compare_paired(theirs, ours).outcome == mirrored


def test_a_score_to_maximize_has_a_difference_and_diverging_is_still_bad():
    result = compare_paired([0.91, 0.82, 0.715], [0.8, 0.7, 0.6], maximize=True)
    assert (result.outcome, result.ratio) == ("better", None)
    assert str(result) == "+0.115 (+0.103 to +0.127)"
    assert compare_paired([None] * 3, [0.0, 0.1, 0.2], maximize=True).outcome == "worse"


def test_one_run_played_many_times_has_no_interval():
    result = compare_paired([0.897, 0.897 + 1e-9] * 8, [1.0] * 16)
    assert (result.outcome, result.same_run, str(result)) == ("unclear", True, "0.897")
