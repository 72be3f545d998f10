"""From runs to rates, words and pictures."""

import math
from types import SimpleNamespace

import pytest
import torch

from lrpilot.commands.compare import plots, words
from lrpilot.commands.compare.entrants import SHIPPED, Controller, Entrant
from lrpilot.commands.compare.runner import best_rate, rate_beyond
from lrpilot.commands.compare.summary import summarise
from lrpilot.intervals import mean_and_margin
from lrpilot.plotting import render

MINE, THEIRS = (Entrant("pilot", one) for one in (Controller("a", "a", 40), Controller(SHIPPED)))


def runs(*scores, val=None, val_loss=1.0):
    return [
        {"val_score": val or score, "val_loss": val_loss, "test_score": score}
        | {"test_accuracy": None, "steps": [1, 2], "rates": [0.1, 0.0], "train_losses": [3, score]}
        for score in scores
    ]


def task(maximize=False):
    return SimpleNamespace(maximize=maximize, objective_name="loss")


def test_rates_are_chosen_on_validation_and_seeds_are_paired():
    sweep = {0.1: runs(1.0, 4.0, val=1.0), 0.2: runs(0.1, 0.1, val=2.0), 0.3: runs(0.1, None)}
    sweeps = {THEIRS: {None: runs(0.5, 2.0)}, Entrant("linear"): sweep}
    pilot, linear, _ = rows = summarise(sweeps | {Entrant("prodigy"): {None: runs(None, 1)}}, False)
    assert (linear.rate, linear.mean(), linear.at_edge) == (0.1, 2.5, True)
    assert [pilot.against_sweep.ratio, *pilot.against_sweep.interval] == pytest.approx([0.5] * 3)
    text = words.page("", task(), rows, [], str)
    assert "diverged in 1" in text
    assert "0.1 (edge)" in text


def test_the_loss_breaks_a_tie_of_the_metric():
    sweep = {rate: runs(1.0, val_loss=loss) for rate, loss in ((1, 0.3), (2, 0.1), (3, 0.2))}
    assert best_rate(sweep, True) == 2


@pytest.mark.parametrize(
    ("scores", "beyond"),
    [
        ({1e-3: 3, 3e-3: 2, 1e-2: 1}, 3e-2),
        ({1e-3: 1, 3e-3: 2, 1e-2: 3}, 3e-4),
        ({1e-3: 2, 3e-3: 1, 1e-2: 3}, None),
        ({1.0: 2, 2.0: 1}, 4.0),
        ({1e-5: 2, 1.0: 1}, 10.0),
        ({1.0: None, 10.0: None}, 0.1),
        ({1.0: 1}, None),
    ],
)
def test_a_sweep_widens_past_its_best_edge(scores, beyond):
    assert rate_beyond({rate: runs(score) for rate, score in scores.items()}, False) == beyond


@pytest.mark.parametrize(
    ("mine", "theirs", "maximize", "said"),
    [
        ((0.80, 0.81, 0.79), (1.0, 1.02, 0.98), False, "is better than the shipped"),
        ((0.80, 0.81, 0.79), (1.0, 1.02, 0.98), True, "is worse than the shipped"),
        ((-2.0, -2.1, -1.9), (-1.0, -1.02, -0.98), False, "is better than the shipped"),
        ((0.5, 1.2, 0.7), (1.0, 1.02, 0.98), False, "not clearly apart"),
        ((0.5,), (1.0,), False, "not clearly apart"),
        ((0.5, 0.5, 0.5), (1.0, 1.0, 1.0), False, "Every seed gave the same run"),
        ((2.0, 2.1, 2.2), (1.0, 1.02, None), False, "diverged seeds: 0 against 1"),
        ((None, None), (None, None), False, "diverged seeds: 2 against 2"),
        ((1e-6, 1.1e-6), (3e-5, 1e-6), False, "1.050e-06"),
    ],
)
def test_the_words_claim_only_what_the_intervals_show(mine, theirs, maximize, said):
    rows = summarise({MINE: {None: runs(*mine)}, THEIRS: {None: runs(*theirs)}}, maximize)
    text = words.page("", task(maximize), rows, [], str)
    assert said in text
    assert ("better than" in text) == ("better than" in said)


def test_pictures_give_the_contenders_the_space_and_each_its_own_look():
    sweeps = {
        Entrant("pilot", Controller(f"c{i}")): {None: runs(1 + i / 100, 1.05)} for i in range(11)
    }
    sweeps[Entrant("linear")] = {0.1: runs(90, 91), 1.0: runs(1.0, 1.1), 10.0: runs(None, None)}
    sweeps[Entrant("default")] = {None: runs(50, 51)}
    rows = summarise(sweeps, False)
    standings, sweep = plots.sweep_figure("", task(), rows).axes
    assert standings.get_xlim()[1] < 3
    assert 0.9 < min(sweep.get_ylim()) < 1.025 < 1.075 < max(sweep.get_ylim()) < 1.3
    assert [text.get_text() for text in standings.texts] == ["48.1, off the chart"]
    lines = plots.curves_figure("", rows).axes[0].lines
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == len(rows)


@pytest.mark.parametrize("scores", [(None, None), (-1.0, 0.0)])
def test_pictures_take_any_scores_and_any_names(scores):
    name = r"_$\no$"
    sweeps = {Entrant("pilot", Controller(name)): {None: runs(*scores)}}
    rows = summarise(sweeps | {Entrant("linear"): {1: runs(*scores), 2: runs(*scores)}}, False)
    curves = plots.curves_figure(name, rows)
    assert curves.legends[0].get_texts()[0].get_text() == f"PilotLR, {name}"
    for figure in (curves, plots.sweep_figure(name, task(), rows)):
        assert render(figure, "png").startswith(b"\x89PNG")


@pytest.mark.parametrize(("count", "t"), [(3, 4.303), (12, 2.201), (31, 2.042)])
def test_intervals_follow_students_t(count, t):
    values = torch.arange(count).double()
    expected = t * values.std().item() / math.sqrt(count)
    assert mean_and_margin(values.tolist())[1] == pytest.approx(expected, rel=1e-3)
