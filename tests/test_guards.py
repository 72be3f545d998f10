"""Runs that a controller would ruin if nothing guarded it, and a sample of random ones."""

import dataclasses
import itertools

import numpy as np
import pytest
from scheduler_runs import assert_close, through_a_file
from support import ROOT, schedule_for

from benchmarks import small_runs
from benchmarks.small_problems import OPTIMIZERS, Problem, Trial, draw
from lrpilot import Pilot, PilotLR, param_groups
from lrpilot.control.controller import Controller
from lrpilot.control.controls import ACTIONS
from lrpilot.control.formulations import PILOT
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.control.stored import controls_of

pytestmark = pytest.mark.filterwarnings("ignore:.*pilot")
# `python -m benchmarks.small_runs --first 0 --runs 16 --sweeps FILE` makes it again,
# once for each --contender.
SWEEPS = ROOT / "tests/files/small-sweeps.json"


@pytest.fixture(params=["PilotLR", "Pilot"])
def contender(request):
    """Pilot takes the place of the problem's optimizer."""
    return request.param


def trained(seed=1, contender="PilotLR", **settings):
    """The held-out loss over that of the best constant guess, and the guards that fired."""
    trial, rates = Trial(problem := Problem(seed, **settings)), []
    if contender == "Pilot":
        optimizer = steering = Pilot(trial.model, problem.planned)
    else:
        optimizer = OPTIMIZERS[problem.optimizer](param_groups(trial.model))
        steering = PilotLR(optimizer, problem.planned, verbose=False)

    def step(loss):
        rates.append(optimizer.param_groups[0]["lr"])
        if optimizer is not steering:
            optimizer.step()
        steering.step(loss=loss)

    score = small_runs.train(trial, step) / trial.constant_score()
    replayed = controls_of(through_a_file(steering.steering_state()))
    assert_close([c.rate_of(optimizer.param_groups[0]["role"]) for c in replayed], rates, 1e-9)
    return score, {guard for row in steering.history for guard in row["guards"].split(", ")}


@pytest.mark.parametrize("seed", [1, 2])
def test_plain_sgd_stays_below_the_edge_of_stability(seed):
    score, guards = trained(seed, teacher="product", steps=900, planned=900)
    assert score < 0.12  # a sweep reaches 0.07
    assert "long step" in guards


@pytest.mark.parametrize(
    "who", [{"optimizer": "sgd"}, {"optimizer": "momentum"}, {"contender": "Pilot"}], ids=str
)
def test_the_unit_of_the_loss_does_not_matter(who):
    short = who | {"steps": 100, "planned": 100}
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
def test_targets_near_3e5_are_learned(contender, settings, most):
    assert trained(1, contender, target_unit=1e5, target_mean=3, **settings)[0] < most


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
def test_runs_at_the_edge_do_not_blow_up(contender, seed, most):
    assert trained(contender=contender, **dataclasses.asdict(draw(seed)))[0] < most


def test_a_level_that_is_far_too_low_for_its_targets_leaps(contender):
    score, guards = trained(1, contender, optimizer="adam", network="linear", target_unit=1e3)
    assert score < 0.3
    assert "short step" in guards


@pytest.mark.parametrize(
    ("contender", "optimizer"), [("PilotLR", "adam"), ("PilotLR", "sgd"), ("Pilot", "adam")]
)
@pytest.mark.parametrize(("steps", "planned"), [(50, 50_000), (600, 60_000)])
def test_a_run_that_stops_early_is_no_worse_than_with_no_scheduler(
    contender, optimizer, steps, planned
):
    problem = Problem(1, optimizer, steps=steps, planned=planned)
    plain = small_runs.at_rate(problem, 1e-3) / Trial(problem).constant_score()
    assert trained(contender=contender, **dataclasses.asdict(problem))[0] < 1.2 * plain


def windows_and_shapes(total, decisions=30):
    controller = Controller(schedule_for(PILOT, total, decisions), False)
    ends = []
    while not controller.finished:
        controller.act(0.0)
        controller.update([], controller.schedule.end - controller.step)
        ends.append(controller.step)
    return ends, np.array([controller.schedule.shape(step) for step in range(min(total, 60_000))])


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


@pytest.mark.parametrize(("level", "probes"), [(0.01, False), (None, True)])
def test_a_first_level_that_the_user_chose_is_not_probed(level, probes):
    schedule = schedule_for(PILOT, 100, 10, level, "all", adaptive=False)
    Controller(schedule, True).act(np.zeros(len(ACTIONS)))
    assert schedule.level < 1e-12 if probes else schedule.level == 0.01


def test_a_sample_of_small_random_runs(contender, tmp_path):
    sweeps = small_runs.Sweeps(SWEEPS)
    sweeps.path = tmp_path / "sweeps.json"
    verdicts = [small_runs.outcome(draw(seed), contender, sweeps)[0] for seed in range(16)]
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
