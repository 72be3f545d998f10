"""Runs that a controller would ruin if nothing guarded it, and a sample of random ones."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from scheduler_runs import Run, assert_close, through_a_file

from benchmarks import small_runs
from benchmarks.small_problems import OPTIMIZERS, Problem, Trial, draw
from lrpilot import PilotLR, checkpoint, param_groups
from lrpilot.control.driver import EpisodeDriver
from lrpilot.control.formulations import PILOT, make_rule
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.control.stored import check_state, controls_of

pytestmark = pytest.mark.filterwarnings("ignore:.*pilot")


@pytest.fixture(autouse=True)
def one_controller(monkeypatch):
    """These runs are chaotic, so each reaches its guard only under the controller it was met with.

    benchmarks/small_runs.py counts the runs that the shipped one ruins.
    """
    monkeypatch.setattr(checkpoint, "SHIPPED", Path(__file__).parent / "files/controller-0.1.0.dat")


def trained(seed=1, **settings):
    """The held-out loss over that of the best constant guess, and the guards that fired."""
    trial = Trial(problem := Problem(seed, **settings))
    optimizer = OPTIMIZERS[problem.optimizer](param_groups(trial.model))
    scheduler = PilotLR(optimizer, problem.planned, verbose=False)
    rates = []

    def step(loss):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(loss)

    score = small_runs.train(trial, step) / trial.constant_score()
    replayed = controls_of(through_a_file(scheduler.state_dict()))
    assert_close([c.rate_of(optimizer.param_groups[0]["role"]) for c in replayed], rates, 1e-9)
    return score, {row["guards"] for row in scheduler.history}


@pytest.mark.parametrize("seed", [1, 2])
def test_plain_sgd_stays_below_the_edge_of_stability(seed):
    score, guards = trained(seed, teacher="product", steps=900, planned=900)
    assert score < 0.12  # a sweep reaches 0.07
    assert "overshoot" in guards


@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
def test_the_unit_of_the_loss_does_not_matter_to_sgd(optimizer):
    short = {"optimizer": optimizer, "steps": 100, "planned": 100}
    usual, *others = (trained(loss_unit=unit, **short)[0] for unit in (1, 1e6, 1e-4))
    assert usual < 0.25
    assert_close(others, [usual] * 2, rtol=0.02)


@pytest.mark.parametrize("optimizer", ["adadelta", "radam"])
def test_a_large_loss_suits_optimizers_that_are_partly_sgd(optimizer):
    assert trained(optimizer=optimizer, loss_unit=1e7)[0] < 0.2


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"activation": "relu"}, 0.3),
        ({"network": "linear"}, 0.3),
        ({"activation": "relu", "depth": 2, "optimizer": "momentum"}, 0.3),
        ({"activation": "tanh"}, 4),  # it saturates at any rate, and untrained it scores 9
    ],
)
def test_sgd_learns_targets_near_3e5(settings, most):
    assert trained(target_unit=1e5, target_mean=3, **settings)[0] < most


@pytest.mark.parametrize(
    ("seed", "most"),
    [
        pytest.param(65, 0.3, id="momentum carries a long gradient on"),
        pytest.param(393, 0.3, id="RMSprop under its eps"),
        pytest.param(711, 1.1, id="a bias diverges outside the sample"),
        pytest.param(744, 1.0, id="a loss creeps above its start"),
        pytest.param(781, 0.7, id="four layers grow to targets of 3600"),
        pytest.param(801, 0.8, id="a leap after a blow-up"),
    ],
)
def test_runs_at_the_edge_do_not_blow_up(seed, most):
    assert trained(**dataclasses.asdict(draw(seed)))[0] < most


@pytest.mark.parametrize(
    ("adaptive", "rise", "cut"), [(False, 2, 1), (False, 5, 25), (False, 1e9, 100), (True, 5, 1)]
)
def test_one_sharp_rise_cuts_sgd_by_its_square(adaptive, rise, cut):
    driver = EpisodeDriver(make_rule(PILOT, 100, 2, None, 0.01, adaptive, "all"), True)
    driver.act(np.zeros(10))
    driver.advance([1.0] * 5 + [rise], 6)
    assert driver.rule.level == pytest.approx(0.01 / cut)


def test_a_level_that_is_far_too_low_for_its_targets_leaps():
    score, guards = trained(optimizer="adam", network="linear", target_unit=1e3)
    assert score < 0.3
    assert "stall" in guards


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize(("steps", "planned"), [(50, 50_000), (600, 60_000)])
def test_a_run_that_stops_early_is_no_worse_than_with_no_scheduler(optimizer, steps, planned):
    problem = Problem(1, optimizer, steps=steps, planned=planned)
    plain = small_runs.at_rate(problem, 1e-3) / Trial(problem).constant_score()
    assert trained(**dataclasses.asdict(problem))[0] < 1.2 * plain


def windows_and_shapes(total, decisions=30):
    driver = EpisodeDriver(make_rule(PILOT, total, decisions, None, None, True), False)
    ends = []
    while not driver.finished:
        driver.act(0.0)
        driver.advance([], driver.rule.end - driver.step)
        ends.append(driver.step)
    return ends, np.array([driver.rule.shape(step) for step in range(min(total, 60_000))])


@pytest.mark.parametrize("total", [1201, 5000, 60_000, 10**7])
def test_a_long_run_starts_like_a_short_one_and_ends_as_planned(total):
    (short_ends, short_shapes), (ends, shapes) = map(windows_and_shapes, (1200, total))
    assert ends[:6] == short_ends[:6]
    assert ends[17:] == [round((d / 30) ** 2 * total) for d in range(18, 31)]
    assert max(b / a for a, b in itertools.pairwise(ends[5:])) < 3
    assert_close(shapes[:48], short_shapes[:48])
    usual = np.array([warmup_and_decay(step, total) for step in range(len(shapes))])
    np.testing.assert_array_equal(shapes[total // 24 :], usual[total // 24 :])
    assert short_shapes.tolist() == [warmup_and_decay(step, 1200) for step in range(1200)]


@pytest.mark.parametrize("decisions", [1, 2, 6, 100])
def test_a_long_run_makes_as_many_decisions(decisions):
    assert len(windows_and_shapes(60_000, decisions)[0]) == decisions


def test_a_stored_run_keeps_the_schedule_that_it_began_with():
    first = Run(steps=60_000).run(3)
    state = check_state(through_a_file(first.scheduler.state_dict()))
    del state["rule"]["timetable"]["prompt"]  # as the releases before format 4 stored it
    first.scheduler.load_state_dict(state)
    assert first.scheduler._driver.rule.shape(100) == warmup_and_decay(100, 60_000)


def test_a_first_level_that_the_user_chose_is_not_probed():
    rule = make_rule(PILOT, 100, 10, None, 0.01, False, "all")
    EpisodeDriver(rule, True).act(np.zeros(10))
    assert rule.level == 0.01
    assert rule.offsets["decay"] == 0  # which an action may leave out


def test_a_sample_of_small_random_runs(tmp_path):
    sweeps = small_runs.Sweeps()
    sweeps.path = tmp_path / "sweeps.json"
    verdicts = [small_runs.outcome(draw(seed), "PilotLR", sweeps)[0] for seed in range(16)]
    assert "blew up" not in verdicts
    assert verdicts.count("untrained") <= 1
    assert verdicts.count("learned") >= 10


def test_the_benchmark_sees_both_kinds_of_ruin(tmp_path, monkeypatch):
    problem, sweeps = Problem(1, steps=50, planned=50), small_runs.Sweeps(tmp_path / "sweeps.json")
    for rate, verdict in ((1e-6, "untrained"), (0.1, "learned"), (10.0, "blew up")):
        monkeypatch.setitem(
            small_runs.CONTENDERS, "fixed", lambda trial, r=rate: small_runs.at_rate(problem, r)
        )
        assert small_runs.outcome(problem, "fixed", sweeps)[0] == verdict
