"""`PilotLR.history` and `PilotLR.plot`."""

from functools import partial

import pandas as pd
import pytest
import torch
from PIL import Image
from scheduler_runs import Run, Stumbling, assert_close, through_a_file

from lrpilot.errors import UserError


class Eventful(Run):
    """It is validated every 20 steps."""

    def report(self, loss):
        if self.taken % 20 == 19:
            self.scheduler.observe_validation(self.held_out())
        super().report(loss)


@pytest.fixture(scope="module")
def run():
    """A step blows its loss up halfway."""
    return Eventful(partial(Stumbling, wrong_rates={100: 50.0}), steps=200, max_lr=0.02).run(200)


def test_columns_hold_the_rates_that_each_role_got(run):
    table = pd.DataFrame(run.scheduler.history).drop_duplicates("step", keep="last")
    columns = [f"lr_{group['role']}" for group in run.optimizer.param_groups]
    used = pd.DataFrame(run.rates, columns=columns).loc[table.step]
    assert table[columns].to_numpy() == pytest.approx(used.to_numpy())
    assert used.max().max() == 0.02
    assert (table[["loss", "val_loss", "level", "lr", "momentum"]].dtypes == "float64").all()


def test_rows_name_the_guards_and_hold_each_validation_once(run):
    table = pd.DataFrame(run.scheduler.history)
    assert 100 <= table[table.guards == "blow-up"].step.min() <= 110
    assert 5 < table.val_loss.count() == table.val_loss.nunique() < 10
    assert table[table.step < 20].val_loss.isna().all()


def test_rows_are_plain_and_keep_the_action_and_the_factors(run):
    history = run.scheduler.history
    assert through_a_file(history) == history
    assert history[0]["lr_bias"] == pytest.approx(history[0]["lr"] * history[0]["factors"]["bias"])
    assert all(row["action"] for row in run.entries())


def test_the_picture_shows_every_step_and_guard(run, tmp_path):
    rates, momentum, losses, guards = run.scheduler.plot(tmp_path / "new/run.png").axes
    assert Image.open(tmp_path / "new/run.png").format == "PNG"
    for i, (line, group) in enumerate(zip(rates.lines, run.optimizer.param_groups, strict=True)):
        assert line.get_label() == group["role"]
        assert line.get_ydata() == pytest.approx([step[i] for step in run.rates])
    assert momentum.lines[0].get_ydata()[-1] == run.optimizer.param_groups[0]["betas"][0]
    assert [line.get_label() for line in losses.lines] == ["training", "validation"]
    blow_ups = guards.lines[[name.get_text() for name in guards.get_yticklabels()].index("blow-up")]
    assert list(blow_ups.get_xdata()) == [row["step"] for row in run.entries("back-off")]


def test_each_validation_is_drawn_at_its_own_step():
    run, given = Run(), []
    for _ in range(4):
        run.run(15).scheduler.observe_validation(loss := run.held_out())
        given.append([run.taken, loss])
    for scheduler in (run.scheduler, Run().resume(run).scheduler):
        assert_close(scheduler.plot().axes[-2].lines[1].get_xydata(), given, 1e-6)


def test_a_run_without_roles_or_steps_has_a_picture(tmp_path):
    run = Run(torch.optim.RMSprop, groups=lambda model: model.parameters())
    assert not any(panel.lines for panel in run.scheduler.plot(tmp_path / "run.svg").axes)
    rates, momentum, *_ = run.run(10).scheduler.plot().axes
    assert rates.lines[0].get_ydata() == pytest.approx([rate for (rate,) in run.rates])
    assert not momentum.lines


def test_a_path_that_is_no_picture_is_left_alone(run, tmp_path):
    (path := tmp_path / "model.pt").write_text("weights")
    with pytest.raises(UserError, match=r"End it in \.png"):
        run.scheduler.plot(path)
    assert path.read_text() == "weights"
