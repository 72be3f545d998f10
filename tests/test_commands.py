"""`lrpilot compare`, `report` and `export`."""

import csv
import json
import math
import runpy
import sys

import own_tasks
import pytest
import torch
from support import lively_checkpoint
from test_scheduler import Loop

from lrpilot import cli, param_groups
from lrpilot.commands.compare.settings import METHODS
from lrpilot.commands.compare.summary import mean_and_margin, summarise, table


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
    assert "34 runs, 0 of them done" in lrpilot(command)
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
    assert "34 runs, 33 of them done" in lrpilot(command)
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


def test_stored_runs_follow_the_data_and_names_stay_text(lrpilot, tmp_path):
    path, command = tmp_path / "<img>_*x*.csv", "--architecture mlp --steps 5 --seeds 1"
    for step, kept in ((1, 0), (1, 1), (2, 0)):
        rows = [f"{i % 2},{i * step % 7},{i % 5}" for i in range(60)]
        path.write_text("\n".join(["kind,a,b", *rows]))
        flags = f"--dataset {path.name} --label-column kind --methods default --workers 1"
        output = lrpilot(f"compare {command} {flags}")
        assert f"1 runs, {kept} of them done" in output
    assert "Label: column 1 ('kind')" in output
    assert (tmp_path / "comparison/table.md").read_text().startswith(r"mlp on &lt;img\>\_\*x\*.csv")


def test_compare_on_a_task_of_ones_own_notices_new_code(lrpilot, tmp_path):
    source = "import own_tasks\nmine = lambda device: own_tasks.changed(steps=5)\n"
    command = "compare --task job.py:mine --seeds 1 --rates 0.01 --workers 1"
    (tmp_path / "job.py").write_text(source)
    assert "9 runs, 0 of them done" in lrpilot(command)
    assert "9 runs, 9 of them done" in lrpilot(command)
    (tmp_path / "job.py").write_text(source + "CHANGED = True\n")
    assert "1 runs, 0 of them done" in lrpilot(f"{command} --methods default")


def test_an_exported_schedule_has_the_factors_and_the_momentum(lrpilot, tmp_path):
    path = lively_checkpoint(tmp_path / "all.dat", "LRPilot-v0", controls="all")
    for suffix in ("py", "json", "csv"):
        lrpilot(f"export --task own_tasks:regression --checkpoint {path} --out all.{suffix}")
    wanted = json.loads((tmp_path / "all.json").read_text())
    optimizer = torch.optim.Adam(param_groups(own_tasks.network()))
    scheduler = runpy.run_path("all.py")["make_scheduler"](optimizer)
    for step, row in enumerate(csv.DictReader((tmp_path / "all.csv").read_text().splitlines())):
        for group in optimizer.param_groups:
            factor = wanted["factors"][group["role"]][step]
            assert group["lr"] == pytest.approx(wanted["rates"][step] * factor)
            assert (group["betas"][0], factor) == (
                float(row["momentum"]),
                float(row[group["role"]]),
            )
        optimizer.step()
        scheduler.step()
    assert (step, len(set(wanted["momentum"])) > 5) == (29, True)
