"""Training a controller for Pilot, and the commands that take the result."""

import contextlib
import functools
import json
from pathlib import Path

import numpy as np
import own_tasks
import pytest
import torch
from support import lively_checkpoint, make, python, settings

from lrpilot import Pilot, checkpoint
from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import Method, train
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.envs.choosing import episode_seed
from lrpilot.envs.playing import plain_batch
from lrpilot.run.cluster import join_cluster
from lrpilot.run.inheritance import inherited
from lrpilot.run.plan import plan_run
from lrpilot.run.progress import SharedProgress
from lrpilot.run.start import load_start
from lrpilot.run.verdict import play_default
from lrpilot.tasks.making import with_adamw_for_pilot
from main import build_model

TASK = f"--task {own_tasks.__file__}:piloted"
FLAG = {"trainee_optimizer": "pilot"}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(**given):
        with contextlib.ExitStack() as held:
            given |= {"workers": 1, "gpu_ids": (-1,)}
            return plan_run(given, held.enter_context(join_cluster()), held)

    return plan


@pytest.mark.parametrize(
    ("given", "for_pilot"),
    [
        (FLAG | {"architecture": "mlp"}, True),
        (FLAG | {"family": True}, True),
        ({"task": own_tasks.piloted}, True),
        (FLAG | {"task": own_tasks.nesterov}, False),
    ],
)
def test_a_run_starts_from_the_controller_of_its_optimizer(given, for_pilot, planned, monkeypatch):
    plan, read, load = planned(**given), [], checkpoint.load
    model = build_model(plan.args, plan)
    monkeypatch.setattr(checkpoint, "load", lambda path: read.append(path) or load(path))
    load_start(plan, model, [], SharedProgress(plan.args))
    assert read == [checkpoint.SHIPPED_PILOT if for_pilot else checkpoint.SHIPPED]


@pytest.mark.parametrize(
    "given",
    [
        {"task": own_tasks.piloted},
        {"task": (own_tasks.piloted, own_tasks.piloted), "steps_range": (10, 20)},
        FLAG | {"architecture": "mlp", "stand_in_widths": (8, 16), "steps": 20, "val_size": 100},
        FLAG | {"family": True, "steps": 20},
    ],
    ids=["own task", "drawn length", "flags", "family"],
)
def test_the_untuned_default_is_a_stock_adamw_in_the_verdict_and_in_compare(given):
    def by_hand(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        decay = functools.partial(warmup_and_decay, total_steps=task.steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
        return Method(optimizer, lambda loss: scheduler.step())

    batch = plain_batch("cpu", settings(controls="all", max_steps=3, **given))
    batch.reset({0: np.random.default_rng(1)})
    task, seed = batch.episodes[0].task, episode_seed(np.random.default_rng(1))
    assert task.traits.is_pilot
    wanted = task.score(train(task, seed, by_hand).model, "val").loss
    stock = with_adamw_for_pilot(task)
    compared = train(stock, seed, functools.partial(methods.default, stock))
    assert task.score(compared.model, "val").loss == pytest.approx(wanted, rel=1e-4)
    for _ in range(2):  # a judge plays all its seeds on one batch
        assert play_default(batch, 1)["loss"] == pytest.approx(wanted, rel=1e-4)


def test_a_checkpoint_of_the_family_remembers_pilot(tmp_path):
    path = lively_checkpoint(tmp_path / "c.dat", "LRPilot-v0", family=True, controls="all", **FLAG)
    again = settings(**inherited(checkpoint.load(path), {}))
    assert again.family
    assert again.for_pilot


def test_flags_that_do_not_fit_are_refused_or_noted(planned):
    assert "--controls all" in planned(controls="level", **FLAG).problems[0]
    assert "leave out --env" in planned(env="CartPole-v1", **FLAG).problems[0]
    assert planned(weight_decay=0.1, stack=True, **FLAG).notes == [
        "Note: --trainee-optimizer pilot leaves --weight-decay, --stack unused."
    ]
    assert not planned(family=True, **FLAG).notes


def test_resnet18_with_rewritten_convolutions_takes_pilots_steps():
    options = {"architecture": "resnet18", "controls": "all", "batch_size": 8, "val_size": 20}
    env = make(**options, **FLAG, max_steps=2, update_freq=1, initial_lr=1e-4)
    env.reset(seed=0)
    for _ in range(2):
        *_, done, _, info = env.step([0.0] * env.action_space.shape[0])
    assert done
    assert info["val_loss"] < 3
    assert env.unwrapped.batch.trainee_rows[0][0].pilot._run.steps == 2


def test_a_trained_controller_is_tested_reported_compared_and_used(lrpilot):
    budget = "--max-episodes 4 --max-steps 6 --workers 1 --test-episodes 2"
    trained = python("-m", "lrpilot", "train", *f"{TASK} {budget}".split(), cwd=Path.cwd())
    assert trained.returncode == 0, trained.stderr
    assert "the shipped controller of Pilot" in trained.stdout + trained.stderr
    (path,), (metrics,) = Path().glob("*/LRPilot-v0.dat"), Path().glob("*/*_metrics.jsonl")
    assert "LRPilot-v0.dat" in repr(Pilot(own_tasks.network(), 9, checkpoint=path))
    tested = python("-m", "lrpilot", "test", path, *TASK.split(), "--num-episodes", 2, cwd=".")
    assert "trained / default" in tested.stdout, tested.stderr
    assert all("The default is AdamW at 1e-3" in each.stdout for each in (trained, tested))
    lrpilot(f"report {metrics} --out report.html")
    assert "pilot" in Path("report.html").read_text().partition("trainee_optimizer")[2][:30]

    compare = f"compare {TASK} --checkpoint mine={path} --seeds 1 --rates 1e-2 --workers 1"
    assert "Add pilot-optimizer" in lrpilot(f"{compare} --methods pilot", fails=True)
    assert "use AdamW" in lrpilot(f"{compare} --methods pilot pilot-optimizer linear")
    results = json.loads(Path("comparison/results.json").read_text())
    labels = ["PilotLR, shipped", "Pilot, mine", "Pilot, shipped", "Warm-up and linear decay"]
    assert [row["label"] for row in results["rows"]] == labels
    assert results["optimizer"] == "AdamW"
    assert list(results["controllers"]) == ["shipped", "mine", "shipped for Pilot"]
    refusal = lrpilot(f"export --architecture mlp --checkpoint {path}", fails=True)
    assert "Pilot cannot be exported" in refusal


def test_export_refuses_a_run_of_pilot(lrpilot):
    torch.save({"optimizer": Pilot(own_tasks.network(), 9).state_dict()}, "state.pt")
    for source in (TASK, "--architecture mlp --trainee-optimizer pilot", "--state state.pt"):
        assert "Pilot cannot be exported" in lrpilot(f"export {source}", fails=True)
