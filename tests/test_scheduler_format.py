"""A saved run must open and go on in every later version.

Each file was saved by a release that wrote its format. For a new format, run
`python tests/test_scheduler_format.py`, with the root on PYTHONPATH.
"""

import tempfile
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from scheduler_runs import Run, assert_close, assert_replays
from support import lively_checkpoint

from lrpilot.control import stored
from lrpilot.control.formats import STATE_FORMAT
from lrpilot.control.schedule import OptimizerTraits, warmup_and_decay

FILES = Path(__file__).parent / "files"
PARTS, SAVED_AT, END = ("model", "optimizer", "scheduler"), 50, 70


class Validated(Run):
    def report(self, loss):
        if self.taken % 7 == 6:
            self.scheduler.observe_validation(self.held_out())
        super().report(loss)


def sample(version):
    saved = torch.load(FILES / f"scheduler-format-{version}.pt", weights_only=True)
    assert saved["scheduler"]["format"] == version
    return saved


def resumed(run, saved):
    for name in PARTS:
        getattr(run, name).load_state_dict(saved[name])
    run.taken, run.rates = SAVED_AT, list(saved.get("rates_before", []))
    return run


@pytest.mark.parametrize("version", range(3, STATE_FORMAT + 1))
def test_a_state_resumes(version):
    """Its controller has all controls. Format 3 was saved in the decay of a run with no length."""
    saved = sample(version)
    run = resumed(Run(steps=None) if version == 3 else Validated(steps=END), saved)
    rates, then = np.array(run.run(END - SAVED_AT).rates[SAVED_AT - END :]), saved["rates"]
    if version == 4:  # it goes on under the installed guards, of which one raises the level
        assert (run.entries()[-1]["step"], run.entries()[-1]["guards"]) == (59, "short step")
        rates[59 - SAVED_AT :] *= (then / rates)[59 - SAVED_AT :, :1]
    assert_close(rates, then, rtol=1e-2)
    assert_close(run.optimizer.param_groups[0]["betas"], saved["betas"], rtol=1e-2)
    assert run.scheduler.finished
    if version > 3:
        assert_replays(run)
        validated = [row["step"] for row in run.scheduler.history if row["val_loss"] is not None]
        assert validated == [8, 18, 24, 31, 39, 49, 59]


def test_a_stored_run_keeps_the_schedule_that_it_began_with():
    (state,) = (saved := sample(4))["scheduler"]["run"]
    state["rule"]["total_steps"] = 60_000
    del state["rule"]["timetable"]["prompt"]  # as the releases before format 4 stored it
    schedule = resumed(Run(steps=60_000), saved).scheduler._controller.schedule
    assert schedule.shape(100) == warmup_and_decay(100, 60_000)


def test_a_momentum_that_an_earlier_format_left_out_is_the_optimizers():
    (state,) = (saved := sample(4))["scheduler"]["run"]
    state["rule"]["own_momentum"] = None  # it was not steered
    assert resumed(Run(steps=END), saved).scheduler._controller.momentum == 0.9


def test_the_layout_covers_every_field():
    controller = Run().run(5).scheduler._controller
    paths = {path for path, _ in stored.LAYOUT.values()}
    apart = {"actor", "memory", "_controls", "schedule.traits"}  # `_controls` is a cache
    fields, names = [], []
    for path, keys in stored.LAYOUT.values():
        part = attrgetter(path)(controller) if path else controller
        fields += [f"{path}.{name}".strip(".") for name in vars(part)]
        names += [f"{path}.{name}".strip(".") for name in stored._names(keys).values()]
    assert set(fields) - paths - apart == set(names)
    assert set(stored._names(stored.TRAITS).values()) == set(OptimizerTraits._fields)


def record():
    torch.manual_seed(0)
    path = FILES / f"scheduler-format-{STATE_FORMAT}.pt"
    with tempfile.TemporaryDirectory() as folder:
        options = {"controls": "all", "max_steps": 12, "hidden_size": 16}
        actor = lively_checkpoint(Path(folder, "all.dat"), "LRPilot-v0", **options)
        run = Validated(steps=END, checkpoint=actor, max_lr=0.03).run(SAVED_AT)
    torch.save({name: getattr(run, name).state_dict() for name in PARTS}, path)
    rates = run.run(END - SAVED_AT).rates
    outcome = {"rates_before": rates[:SAVED_AT], "rates": rates[SAVED_AT:]}
    outcome["betas"] = run.optimizer.param_groups[0]["betas"]
    torch.save(torch.load(path, weights_only=True) | outcome, path)


if __name__ == "__main__":
    record()
