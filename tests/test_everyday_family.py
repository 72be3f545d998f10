"""What everyday recipes add to the task family."""

import dataclasses
import functools
import math

import pytest
import torch
from torch import nn

from lrpilot import PilotLR
from lrpilot.commands.compare.runner import train
from lrpilot.commands.compare.settings import Job
from lrpilot.tasks.family import changes
from lrpilot.tasks.family.everyday import draw_everyday_task
from lrpilot.tasks.family.recipe import OPTIMIZERS, Recipe


def test_a_seed_draws_the_same_task_and_each_runs():
    tasks = [draw_everyday_task(seed) for seed in range(10_000, 10_008)]
    assert {task.roles for task in tasks} == {True, False}
    assert {isinstance(task, Recipe) for task in tasks} == {True, False}
    again = draw_everyday_task(10_003)
    assert again.title == tasks[3].title
    torch.testing.assert_close(again.new_model(0).state_dict(), tasks[3].new_model(0).state_dict())
    for task in tasks:
        losses = train(Job(), dataclasses.replace(task, steps=5), "pilot", 1e-3, 0)[2]
        assert all(map(math.isfinite, losses))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_learns_at_its_usual_level(name):
    task = Job(architecture="mlp", steps=40).build()
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    recipe = Recipe(**fields, other_optimizer=name, clip=1.0, smoothing=0.1)
    model = train(Job(), recipe, "linear", OPTIMIZERS[name][1], 0)[0]
    assert recipe.score(model, "val").loss < 1.5


def test_adapters_start_as_the_network_and_freeze_all_but_its_head():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 2))

    x, adapted = torch.randn(3, 5), changes.with_adapters(build, 2, 2.0)
    torch.testing.assert_close(adapted(x), build()(x))
    learning = [name for name, p in adapted.named_parameters() if p.requires_grad]
    assert learning == ["0.lora_a.weight", "0.lora_b.weight", "2.weight", "2.bias"]
    dropping = changes.with_dropout(functools.partial(changes.head_only, build), 0.5)
    assert not torch.equal(dropping(x), dropping.eval()(x))


def test_a_plain_loop_hands_over_the_validation_loss_evenly(monkeypatch):
    told, task = [], Job(architecture="mlp", steps=12).build()
    observe = PilotLR.observe_validation

    def noting(scheduler, loss):
        told.append((scheduler.last_epoch, loss))
        observe(scheduler, loss)

    monkeypatch.setattr(PilotLR, "observe_validation", noting)
    model = train(Job(), task, "pilot", 1e-3, 0, validations=3)[0]
    assert [step for step, _ in told] == [3, 7, 11]
    assert told[-1][1] == task.score(model, "val").loss
    assert model.training
