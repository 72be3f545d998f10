"""A stored run is reused only if it is the same run."""

import os
import shutil

import pytest
import torch
from own_tasks import changed, network, points
from torch import nn

from lrpilot import checkpoint
from lrpilot.commands.compare import keys
from lrpilot.commands.compare.entrants import Controller, Entrant
from lrpilot.tasks.user_code import load_module


def key(**parts):
    return keys.task_keys(changed(**{"steps": 12} | parts), [0])[0]


def late_penalty(model, batch):
    model.calls = getattr(model, "calls", 0) + model.training
    weight = float(os.environ["PENALTY"]) * (model.calls == 11)
    return (model(batch[0]) - batch[1]).square().mean() + weight * model[0].weight.square().sum()


def halved_gradient():
    model = network()
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    return model


def test_each_part_of_a_task_counts():
    changes = [
        {},
        {"train": [points(16, 2)]},
        {"val": [points(100, 2)]},
        {"test": [points(100, 2)]},
        {"clip": 2.0},
        {"steps": 13},
        {"validations": 0},
        {"optimizer": torch.optim.Adam},
        {"model": lambda: nn.Linear(8, 1)},
        {"model": halved_gradient},
        {"loss": lambda model, batch: (model(batch[0]) - batch[1]).abs().mean()},
        {"metric": lambda model, batch: model(batch[0]).mean()},
        {"metric": lambda model, batch: model(batch[0]).std()},
    ]
    assert len({key(**parts) for parts in changes}) == len(changes)
    assert key() == key(name="renamed")


def test_a_variable_counts_however_late_it_acts(monkeypatch):
    found = []
    for value in ("0.1", "0.2", "0.1"):
        monkeypatch.setenv("PENALTY", value)
        found.append(key(loss=late_penalty))
    assert found[0] == found[2] != found[1]


def test_a_seed_keeps_its_key_among_other_seeds():
    task = changed(steps=3)
    few, more = keys.task_keys(task, [1]), keys.task_keys(task, [0, 1])
    assert few[1] == more[1] != more[0]


@pytest.mark.parametrize("name", ["rule.py", "controller.dat", "users_code.py"])
def test_code_counts_even_where_a_run_does_not_show_it(name, tmp_path, monkeypatch):
    path = tmp_path / name
    path.write_text("LIMIT = 1")
    if name == "users_code.py":
        monkeypatch.syspath_prepend(tmp_path)
        load_module(str(path))
    else:
        monkeypatch.setattr(keys, "_PACKAGE", tmp_path)
    before = key()
    path.write_text("LIMIT = 2")
    assert key() != before


def test_a_controller_counts_by_its_content(tmp_path):
    def of(name, source):
        path = shutil.copy(source, tmp_path / "one.dat")
        return keys.entrant_key(Entrant("pilot", Controller(name, path)))

    other = checkpoint.SHIPPED.with_name("level.dat")
    assert of("a", checkpoint.SHIPPED) == of("b", checkpoint.SHIPPED) != of("a", other)
