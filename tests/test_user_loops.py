"""The benchmark of users' loops tells harm from none, and a sample of it runs on Pilot.

To make AdamW's results for the sample again, delete their file and run
`python -m benchmarks.user_loops --first 0 --runs 10 --baselines tests/files/loop-baselines.json`.
"""

import math
import shutil
from pathlib import Path

import pytest

from benchmarks import user_loops
from benchmarks.loop_problems import Loop, Trial, draw
from benchmarks.user_loops import Baselines, judge, outcome, run_adamw

STORED = Path(__file__).parent / "files" / "loop-baselines.json"
# Pilot overfits these two, which have 150 and 300 examples and no validation. It ends at 1.5 and
# 2.8 times AdamW's best.
HARMED = {2, 4}
PLAIN = Loop(0, steps=100)
ADAPTERS = Loop(1, steps=100, start="adapters", shift=0.8, rank=4, steps_a_pass=8, nans_every=20)


@pytest.fixture
def baselines(tmp_path):
    return Baselines(tmp_path / "baselines.json")


@pytest.mark.parametrize("loop", [PLAIN, ADAPTERS], ids=["plain", "adapters"])
def test_a_far_too_low_rate_is_harmed_and_the_best_is_not(loop, baselines):
    first, rate, best = baselines.best(loop)
    assert best < first / 2
    assert run_adamw(loop, rate) == pytest.approx(best, rel=1e-4)
    assert not judge(loop, best, baselines).harmed
    assert judge(loop, run_adamw(loop, 1e-5), baselines).harmed
    assert judge(loop, math.inf, baselines).harmed


@pytest.mark.parametrize(
    ("first", "others", "score", "harmed"),
    [
        (10, (1, 1), 1.3, True),
        (10, (1, 1), 1.2, False),  # under a quarter
        (10, (1.1, 1.4), 1.3, False),  # within the noise
        (50, (1, 1), 1.3, False),  # under 1% of the first score
    ],
)
def test_harm_needs_all_three_margins(first, others, score, harmed, baselines, monkeypatch):
    monkeypatch.setattr(Trial, "score", lambda trial: first)
    monkeypatch.setattr(user_loops, "run_adamw", lambda loop, rate, order=0: (1, *others)[order])
    assert judge(PLAIN, score, baselines).harmed == harmed


def test_stored_baselines_are_not_run_again(baselines, monkeypatch):
    result = judge(PLAIN, 9.0, baselines)
    monkeypatch.delattr(user_loops, "run_adamw")
    assert judge(PLAIN, 9.0, Baselines(baselines.path)) == result


def test_a_printed_loop_builds_the_same_loop():
    assert all(eval(repr(loop)) == loop for loop in map(draw, range(50)))


@pytest.mark.filterwarnings("ignore:.*pilot")
def test_pilot_harms_no_further_loop_of_the_first_ten(tmp_path):
    baselines = Baselines(Path(shutil.copy(STORED, tmp_path)))
    assert {seed for seed in range(10) if outcome(draw(seed), baselines).harmed} <= HARMED
