"""`lrpilot compare`, `report` and `export`."""

import json
import math
import runpy
import sys

import pytest
import torch
from test_scheduler import Loop

from lrpilot import cli
from lrpilot.compare.settings import METHODS
from lrpilot.compare.summary import mean_and_margin, summarise, table


@pytest.fixture
def lrpilot(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LRPILOT_COMMAND", "")

    def call(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["lrpilot", *command.split()])
        if not fails:
            cli.main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        return capsys.readouterr().err

    return call


def test_compare_runs_every_method_and_resumes(lrpilot, tmp_path):
    command = "compare --architecture mlp --steps 60 --seeds 2 --rates 1e-5 3e-3 1e6 --workers 2"
    assert "52 runs, 0 of them done" in lrpilot(command)
    out = tmp_path / "comparison"
    first = json.loads((out / "results.json").read_text())["rows"]
    rows = {row["method"]: row for row in first}
    assert list(rows) == list(METHODS)
    assert (rows["linear"]["rate"], rows["linear"]["runs"], rows["pilot"]["runs"]) == (3e-3, 3, 1)
    assert rows["pilot"]["ratio"] < 1.2 < rows["untrained"]["ratio"]
    assert rows["replay"]["test_losses"] != rows["pilot"]["test_losses"]
    assert all((out / name).read_bytes()[1:4] == b"PNG" for name in ("sweep.png", "curves.png"))

    runs = out / "runs.jsonl"
    runs.write_bytes(runs.read_bytes()[:-100])  # as a kill during a write leaves it
    assert "52 runs, 51 of them done" in lrpilot(command)
    assert json.loads((out / "results.json").read_text())["rows"] == first
    assert "another steps" in lrpilot(command + " --steps 61", fails=True)
    assert "2 problems" in lrpilot("compare --seeds 0 --methods magic", fails=True)


def fake_run(method, rate, seed, val_loss, test_loss):
    values = {"val_loss": val_loss, "test_loss": test_loss, "test_accuracy": None}
    return {"method": method, "rate": rate, "seed": seed, **values}


def test_rates_are_chosen_on_validation_and_seeds_are_paired():
    runs = [fake_run("linear", 0.1, seed, 1.0, loss) for seed, loss in enumerate((1.0, 4.0))]
    runs += [fake_run("linear", 0.2, seed, 2.0, 0.1) for seed in range(2)]
    runs += [fake_run("linear", 0.3, seed, loss, loss) for seed, loss in enumerate((0.1, None))]
    runs += [fake_run("pilot", 1e-3, seed, 9.0, loss) for seed, loss in ((1, 2.0), (0, 0.5))]
    runs += [fake_run("prodigy", 1.0, seed, None, None) for seed in range(2)]
    pilot, linear, _ = rows = summarise(runs)
    assert (linear["rate"], linear["test_loss"], linear["at_edge"]) == (0.1, 2.5, True)
    assert [pilot["ratio"], *pilot["ratio_interval"]] == pytest.approx([0.5] * 3)
    assert "diverged in 2" in table(rows)


@pytest.mark.parametrize(("count", "t"), [(3, 4.303), (12, 2.201), (31, 2.042)])
def test_intervals_follow_students_t(count, t):
    values = torch.arange(count).double()
    expected = t * values.std().item() / math.sqrt(count)
    assert mean_and_margin(values.tolist())[1] == pytest.approx(expected, rel=1e-3)


def test_an_exported_schedule_repeats_the_run(lrpilot, tmp_path):
    loop = Loop().run(50)
    torch.save(loop.scheduler.state_dict(), tmp_path / "early.pt")
    assert "step 50 of 120" in lrpilot("export --state early.pt", fails=True)
    torch.save({"lr_schedulers": [loop.run(70).scheduler.state_dict()]}, tmp_path / "run.pt")
    lrpilot("export --state run.pt")
    assert "lrpilot" not in (tmp_path / "schedule.py").read_text()
    again = Loop()
    again.scheduler = runpy.run_path("schedule.py")["make_scheduler"](again.optimizer)
    again.run(120, lambda scheduler, loss: scheduler.step())
    torch.testing.assert_close(again.rates, loop.rates, rtol=1e-12, atol=0)
    assert "--overwrite" in lrpilot("export --state run.pt", fails=True)

    lrpilot("export --architecture mlp --steps 40 --out rates.json")
    lrpilot("export --architecture mlp --steps 40 --out rates.csv")
    lines = (tmp_path / "rates.csv").read_text().splitlines()[1:]
    rates = json.loads((tmp_path / "rates.json").read_text())["rates"]
    assert [float(line.split(",")[1]) for line in lines] == rates
    assert len(set(rates)) == 40


def test_the_report_is_self_contained_and_names_stay_text(lrpilot, tmp_path):
    name = "<script>alert('é')</script>"

    def record(kind, episodes, **values):
        return json.dumps({"kind": kind, "time": episodes, "episodes": episodes, **values})

    lines = [record("start", 0), record("test", 1, reward_mean=777, best=True)]
    lines += [record("start", 0, settings={"env": name, "dataset": name})]
    lines += [record("episode", i, reward=i % 7, val_loss=None) for i in range(300)]
    lines += [record("test", 300, reward_mean=-4.25, best=True), record("event", 9, message=name)]
    (tmp_path / "X_metrics.jsonl").write_text("\n".join(lines) + '\n{"kind": "epi')
    lrpilot("report .")
    page = (tmp_path / "X_report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;alert(&#x27;é") == 5
    assert page.count("<img") == page.count('src="data:') == page.count("src=") == 2
    assert "<b>-4.25</b>" in page
    assert "not a metrics file" in lrpilot("report X_report.html", fails=True)
