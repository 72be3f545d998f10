"""`lrpilot export`."""

import csv
import json
import runpy
from functools import partial
from pathlib import Path

import own_tasks
import pytest
import torch
from support import ROOT
from torch import nn

from lrpilot import Pilot, PilotLR, __version__, checkpoint, param_groups
from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import Method, train
from lrpilot.control.stored import controls_of
from lrpilot.integrations.common import PilotAsScheduler

TASK = "--task own_tasks:regression"


def by_schedule(make_optimizer, needs_model=False):
    """The losses of the task's first seed under schedule.py."""

    def make_method(model):
        optimizer = make_optimizer(model)
        make_scheduler = runpy.run_path("schedule.py")["make_scheduler"]
        scheduler = make_scheduler(optimizer, *[model] * needs_model)
        return Method(optimizer, lambda loss: scheduler.step())

    return train(own_tasks.changed(clip=None), 0, make_method).losses


def test_the_schedule_repeats_the_run_on_any_ordinary_optimizer(lrpilot, job):
    lrpilot(f"export {job('clip=None')}")
    task = own_tasks.changed(clip=None)
    wanted = train(task, 0, partial(methods.pilot_lr, task), task.validations).losses
    wanted, adamw = pytest.approx(wanted, rel=1e-4), torch.optim.AdamW

    def in_two(model):
        return adamw([{"params": [p for p in model.parameters() if p.dim() == d]} for d in (1, 2)])

    assert by_schedule(lambda model: adamw(param_groups(model))) == wanted
    assert by_schedule(lambda model: adamw(model.parameters())) == wanted
    assert by_schedule(lambda model: adamw(model.parameters(), torch.tensor(0.1))) == wanted
    assert by_schedule(lambda model: adamw(model.named_parameters("module"))) == wanted
    assert by_schedule(in_two, needs_model=True) == wanted
    with pytest.raises(ValueError, match=r"Call make_scheduler\(optimizer, model\)"):
        by_schedule(in_two)
    with pytest.raises(ValueError, match="no role for weight, bias"):
        by_schedule(lambda model: adamw(nn.Linear(1, 1).named_parameters()))
    assert "lrpilot" not in Path("schedule.py").read_text()


def test_the_three_formats_agree_and_say_what_ran(lrpilot, job):
    name = '""" \\ \n{é}\'; import trap'
    task = job(f"name={name!r}")
    for suffix in ("py", "json", "csv"):
        lrpilot(f"export {task} --out all.{suffix}")
    module, record = runpy.run_path("all.py"), json.loads(Path("all.json").read_text())
    assert module["SOURCE"] == record["source"]
    assert (record["source"]["task"], record["source"]["version"]) == (
        f"{name}, 30 steps",
        __version__,
    )
    assert record["weights"]["0.weight"] == ["input", [16, 8]]
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    columns = {key: [float(row[key]) for row in rows] for key in rows[0]}
    assert columns["lr"] == record["rates"] == module["RATES"]
    assert columns["momentum"] == record["momentum"] == module["MOMENTUM"]
    assert columns["late"] == record["factors"]["late"] == module["FACTORS"]["late"] != [1] * 30


@pytest.mark.parametrize("grouped", [param_groups, nn.Module.parameters])
def test_a_saved_state_repeats_its_run(lrpilot, grouped):
    def piloted(model, steps=30):
        optimizer = torch.optim.Adam(grouped(model))
        scheduler = PilotLR(optimizer, steps, max_lr=5e-3)
        return Method(optimizer, scheduler.step, scheduler=scheduler)

    task = own_tasks.changed(clip=None)
    torch.save(train(task, 0, partial(piloted, steps=50)).method.scheduler.state_dict(), "early.pt")
    assert "step 30 of 50" in lrpilot("export --state early.pt", fails=True)
    run = train(task, 0, piloted)
    torch.save({"lr_schedulers": [run.method.scheduler.state_dict()]}, "run.pt")
    lrpilot("export --state run.pt")
    wanted = pytest.approx(run.losses, rel=1e-4)
    assert by_schedule(lambda model: torch.optim.Adam(grouped(model))) == wanted
    if grouped is param_groups:
        with pytest.raises(ValueError, match="Export again with --task"):
            by_schedule(lambda model: torch.optim.Adam(model.parameters()))
    lrpilot(f"export --state run.pt {TASK} --overwrite")
    assert by_schedule(lambda model: torch.optim.Adam(model.parameters())) == wanted


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_rates_of_an_earlier_format_are_replayed(version):
    state = torch.load(ROOT / f"tests/files/scheduler-format-{version}.pt")["scheduler"]
    state = state["run"][0] if "run" in state else state
    steps = controls_of(state)
    decisions = [entry for entry in state["history"] if entry["step"] < len(steps)]
    assert len(steps) == state["last_epoch"]
    assert len(decisions) > 3
    rates = [steps[entry["step"]].rate for entry in decisions]
    assert rates == pytest.approx([entry["lr"] for entry in decisions])


@pytest.mark.parametrize("name", ["train.py", "config.json", "data.csv"])
def test_only_an_exported_schedule_is_replaced_and_only_when_asked(lrpilot, name):
    command = f"export {TASK} --steps 3 --out {name}"
    Path(name).write_text("mine")
    assert "not an exported schedule" in lrpilot(f"{command} --overwrite", fails=True)
    assert Path(name).read_text() == "mine"
    Path(name).unlink()
    lrpilot(command)
    assert "--overwrite" in lrpilot(command, fails=True)
    assert "Wrote 3 rates" in lrpilot(f"{command} --overwrite")


def test_the_state_that_a_library_saves_beside_pilot_is_refused(lrpilot):
    torch.save(PilotAsScheduler(Pilot(nn.Linear(2, 2), 3)).state_dict(), "scheduler.pt")
    assert "Pilot cannot be exported" in lrpilot("export --state scheduler.pt", fails=True)


def test_a_checkpoint_chooses_no_code(lrpilot, tmp_path):
    Path("trap.py").write_text("open('sprung', 'w')")
    state = checkpoint.load(checkpoint.SHIPPED)
    state["settings"] |= dict.fromkeys(("task", "architecture"), "trap:main")
    checkpoint.save(state, tmp_path / "task.dat")
    lrpilot(f"export {TASK} --steps 3 --checkpoint task.dat")
    state["settings"]["env"] = "trap:Env-v0"
    checkpoint.save(state, tmp_path / "env.dat")
    assert "trained on" in lrpilot("export --checkpoint env.dat --overwrite", fails=True)
    assert "0 PilotLR states" in lrpilot("export --state task.dat --overwrite", fails=True)
    assert not Path("sprung").exists()
