"""`lrpilot.fit`, from a plain script and from this process."""

import io
import json
import os
import signal
import threading
import types

import own_tasks
import pandas as pd
import pytest
from support import python, read_records, wait_for

import lrpilot
from lrpilot import checkpoint, fitting, terminal
from lrpilot.run.inheritance import inherited

SMALL = {"workers": 1, "gpu_ids": -1, "max_steps": 3, "test_episodes": 1}
# No `__main__` guard, lambdas and closures, and modules that have the trainer's names.
SCRIPT = """
import json, multiprocessing, os, random, signal, sys, threading
import numpy as np, torch, torch.nn.functional as F
import lrpilot, model, utils

print("top of the script")
x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
rows = torch.utils.data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())

def accuracy(net, batch):
    return (net(batch[0]).argmax(1) == batch[1]).float().mean()

task = lrpilot.Task(
    model=lambda: model.Net(),
    train=torch.utils.data.DataLoader(rows, 32, shuffle=True),
    val=[rows[:]],
    loss=lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]) * utils.SCALE,
    optimizer=lambda groups: torch.optim.Adam(groups, 1e-6),
    steps=120,
    metric=accuracy,
    maximize=True,
)

def state():
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        multiprocessing.get_start_method(allow_none=True),
        (os.getcwd(), [*sys.path], dict(os.environ), threading.enumerate()),
        [sys.modules.get(name) for name in ("main", "train", "test", "model", "utils")],
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )

before = state()
first = lrpilot.fit(task, max_episodes=4, verdict_seeds=4, **SMALL)
second = lrpilot.fit(task, max_episodes=np.int64(2), verdict_seeds=0, load=True, **SMALL)
assert state() == before
lrpilot.PilotLR(torch.optim.Adam(model.Net().parameters()), 120, checkpoint=second.checkpoint)
print(json.dumps([first.verdict, first.metrics, second.verdict, second.metrics]))
"""
MODEL = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_plain_script_fits_twice_for_its_metric_and_is_left_as_it_was(folder):
    (folder / "job.py").write_text(f"SMALL = {SMALL}\n{SCRIPT}")
    (folder / "model.py").write_text(MODEL)
    (folder / "utils.py").write_text("SCALE = 2")
    result = python("job.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("top of the script") == 1
    assert not any(mark in result.stdout + result.stderr for mark in ("%|", "\x1b"))
    explained = result.stdout.partition("Test after")[0]
    assert "The score is how far the validation accuracy improves" in explained
    assert "resume  the same call with load=True" in result.stdout
    verdict, metrics, none, later = json.loads(result.stdout.splitlines()[-1])

    assert "final validation accuracy (higher is better)" in verdict["message"]
    assert 1 >= verdict["trained"] > verdict["default"] + 0.1
    assert verdict["against_default"]["outcome"] == "better"
    table = pd.DataFrame(metrics)
    assert table[table.kind == "episode"].objective.between(0, 1).sum() == 4
    assert (none, later[0]["resumed"], later[-1]["episodes"]) == (None, True, 6)
    with pytest.raises(ValueError, match=r"given to lrpilot\.fit.*Add --task"):
        inherited(checkpoint.load("trained_models/LRPilot-v0.dat"), {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_episode": 3}, "max_episode is not a setting. Did you mean max_episodes"),
        ({"help": True}, "help is not a setting. See `lrpilot train --help`"),
        ({"overwrite": "no"}, "overwrite is 'no'; it must be True or False"),
        ({"workers": 1.5}, "workers is '1.5'; it must be a whole number"),
        ({"workers": 0, "gamma": 2}, "2 problems:\n  - gamma is 2.*\n  - workers is 0"),
        ({"target": ""}, "^target has an empty value. Give it one, or leave it out"),
        ({"log_dir": ""}, "^log_dir has an empty value"),
        ({"load": True}, "Cannot read the checkpoint"),
    ],
)
def test_bad_settings_raise_in_the_words_of_the_call(folder, settings, message):
    with pytest.raises(ValueError, match=message):
        lrpilot.fit(own_tasks.regression, **settings)
    assert not list(folder.iterdir())


def test_a_terminal_gets_a_bar(monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    line = fitting._status_line()
    line.show([("3 episodes", "cyan")], 0.5)
    line.bar.refresh()
    line.clear()
    assert all(text in screen.getvalue() for text in ("50%|", "3 episodes"))


def test_a_log_gets_a_few_plain_lines_an_hour(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(terminal, "time", types.SimpleNamespace(monotonic=lambda: now))
    line = fitting._status_line()
    for now in range(3600):
        line.show([("3 episodes", "cyan")], now / 3600)
    out, err = capsys.readouterr()
    assert 10 < out.count("% | 3 episodes\n") == len(out.splitlines()) < 40
    assert not err


def test_a_task_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied to the workers"):
        lrpilot.fit(own_tasks.changed(model=lambda: lock and own_tasks.network()))


def test_a_run_that_fails_raises_with_the_cause():
    def batches():
        yield from [own_tasks.points(8, 0)] * 20
        raise KeyError("no such row")

    with pytest.raises(RuntimeError, match="no such row"):
        lrpilot.fit(own_tasks.changed(train=batches), max_episodes=2, max_restarts=0, **SMALL)
    with pytest.raises(
        ValueError, match="Add load=True to resume it, overwrite=True to replace it"
    ):
        lrpilot.fit(own_tasks.regression, **SMALL)


def test_ctrl_c_saves_and_is_passed_on(folder):
    def interrupt():
        wait_for(lambda: read_records(folder, "update"))
        os.kill(os.getpid(), signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        lrpilot.fit(own_tasks.regression, max_time=200, save_interval=200, **SMALL)
    signal.signal(signal.SIGINT, usual)
    saved = checkpoint.load("trained_models/LRPilot-v0.dat")["updates"]
    assert saved >= read_records(folder, "update")[-1]["updates"] > 0
