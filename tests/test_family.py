"""The task family."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from support import make
from torch import nn

from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.settings import Job
from lrpilot.tasks.family import changes
from lrpilot.tasks.family.basic import fresh_or_trained
from lrpilot.tasks.family.designs import SHARES, draw_design
from lrpilot.tasks.family.draw import draw_task
from lrpilot.tasks.family.recipe import OPTIMIZERS, Recipe
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack

# Controllers are fitted to some seeds and reported on others, so a seed must keep its meaning.
TITLES = {
    10002: "mlp 2x64 (layer norm) on denoising, adadelta, 258 steps of 32",
    10003: "plain convnet 3x16 (batch norm) on clutter, uncentred, adam, 228 steps of 32",
    10004: "8 of 1061 rows on new words, adagrad, 123 steps of 16",
    10006: "partly trained mlp 3x32 (batch norm) on clothes, muon, 50 steps of 32",
    10008: "constants beside an mlp on a law, adam, 500 steps of 32",
    10011: "table factors of 739 rows on clicks, adagrad, 117 steps of 128",
    10012: "patch transformer 2x32 on clothes, adam, 217 steps of 8",
    10020: "lstm 64 on language, adamw, 70 steps of 8",
}


@pytest.mark.parametrize("seed", TITLES)
def test_a_seed_keeps_its_task_and_it_runs(seed):
    task = draw_task(seed)
    assert task.title == TITLES[seed]
    assert task.traits.has_roles == task.roles
    short = dataclasses.replace(task, steps=5)
    assert all(map(math.isfinite, train(short, 0, lambda m: methods.pilot_lr(short, m)).losses))


def test_the_designs_are_of_many_kinds():
    names = " ".join(draw_design(np.random.default_rng(seed)).name for seed in range(10000, 10060))
    for kind in ("mlp", "convnet", "residual", "transformer", "patch", "lstm", "batch", "none"):
        assert kind in names


def test_every_set_of_controls_meets_the_same_tasks():
    envs = [make(family=True, controls=controls) for controls in ("level", "all")]
    first, second = (env.reset(seed=0)[1]["val_loss"] for env in envs)
    assert first == second


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SHARES, ids=lambda kind: kind.__name__)
def test_every_kind_stacks(kind, seed, monkeypatch):
    monkeypatch.setattr("lrpilot.tasks.family.basic.draw_design", kind)
    monkeypatch.setattr("lrpilot.tasks.family.basic._fine_tuning", lambda rng, task, *rest: task)
    task = fresh_or_trained(np.random.default_rng(seed), torch.device("cpu"))
    stack, single = Stack(task, [1, 2]), Trainee(task, 2, fast=False)
    stacked, alone = stack.train([[1e-2] * 5, [1e-5] * 3]), single.train([[1e-5] * 3])
    torch.testing.assert_close(stacked.losses[1, :3], alone.losses[0], rtol=5e-3, atol=1e-4)
    torch.testing.assert_close(stacked.sample[1, :2], alone.sample[0, :2], rtol=0.05, atol=2e-4)
    assert (
        torch.cosine_similarity(stacked.sample[1, 2].ravel(), alone.sample[0, 2].ravel(), 0) > 0.9
    )
    losses = [trainees.score("val").loss[-1] for trainees in (stack, single)]
    torch.testing.assert_close(*losses, rtol=5e-3, atol=1e-4)
    assert stack.plan.network == single.plan.network


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_learns_at_its_usual_level(name):
    task = Job(architecture="mlp", steps=40).build()
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    recipe = Recipe(**fields, other_optimizer=name, clip=1.0, smoothing=0.1)
    run = train(recipe, 0, lambda model: methods.linear(recipe, model, OPTIMIZERS[name][1]))
    assert recipe.score(run.model, "val").loss < 1.5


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


@pytest.mark.parametrize("seed", range(3))
def test_other_units_change_the_weights_and_not_the_function(seed):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 2))

    x, plain, changed = torch.arange(9), build(), changes.in_other_units(build, seed)
    torch.testing.assert_close(changed(x), plain(x))
    assert not any(torch.equal(changed[i].weight, plain[i].weight) for i in (0, 1, 3))
