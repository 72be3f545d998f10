"""`lrpilot.Task` in the environments, and the same controller in a plain loop."""

import dataclasses
import functools
import random

import gymnasium
import numpy as np
import own_tasks
import pytest
import torch
from own_tasks import changed, mse, network, points
from support import lively_checkpoint
from torch import nn

from lrpilot import Pilot, checkpoint
from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import train
from lrpilot.envs import DISCRETE, PILOT
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.errors import UserError
from lrpilot.tasks.fingerprint import fingerprint
from lrpilot.tasks.tensors import OptimizerSpec
from lrpilot.trainees.plain import PlainTrainee
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack

KINDS = ["regression", "nesterov", "negative", "with_workers", "streams", "hugging_face"]


def episode(env, seed):
    first, total = env.reset(seed=seed)[1]["val_loss"], 0.0
    for _ in range(5):
        _, reward, terminated, _, info = env.step(np.zeros(1))
        total += reward
    assert terminated
    return first, info["val_loss"], total


def global_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_a_seed_fixes_everything(kind):
    options = {"task": f"own_tasks:{kind}", "max_steps": 5, "initial_lr": 0.02}
    env = gymnasium.make(PILOT, val_freq=5, **options)
    before = global_states()
    first, other, again = (episode(env, seed) for seed in (3, 4, 3))
    assert global_states() == before
    assert first == again != other
    assert first[1] < first[0]
    assert first[2] > 0
    assert env.unwrapped.batch.trainee_rows[0][0].model.training
    assert episode(gymnasium.make(PILOT, val_freq=2, **options), 3)[1] == first[1]


def test_slots_of_a_vector_share_loaders_and_still_equal_single_environments():
    options = {"task": own_tasks.regression("cpu"), "max_steps": 5, "initial_lr": 0.02}
    vector = gymnasium.make_vec(PILOT, 2, **options)
    vector.reset(seed=3)
    losses = [vector.step(np.zeros((2, 1)))[4]["val_loss"] for _ in range(5)][-1]
    assert losses.tolist() == [episode(gymnasium.make(PILOT, **options), s)[1] for s in (3, 4)]


def test_steps_set_the_length_and_the_direct_rule_sees_predictions():
    for options in ({"task": own_tasks.regression}, {"architecture": "mlp"}):
        env = gymnasium.make(DISCRETE, steps=7, max_steps=2, initial_lr=0.01, **options)
        env.reset(seed=0)
        observation, _, _, truncated, _ = [env.step(2) for _ in range(2)][-1]
        optimizer = env.unwrapped.batch.trainee_rows[0][0].optimizer
        assert truncated
        assert int(optimizer.state_dict()["state"][0]["step"]) == 7
    assert observation[3] > 0


def test_the_held_out_loss_is_a_mean_over_examples():
    task = own_tasks.regression("cpu")
    model, (x, y) = task.new_model(0), points(100, 1)
    model[1].eval()
    loss = task.score(model, "val").loss
    assert (model.training, model[1].training) == (True, False)
    assert loss == pytest.approx((model.eval()(x) - y).square().mean().item())


def test_the_users_roles_reach_the_trainee_and_the_fingerprint():
    env = gymnasium.make(PILOT, task=own_tasks.overruled, controls="all")
    env.reset(seed=0)
    trainee = env.unwrapped.batch.trainee_rows[0][0]
    (heads,) = [g["params"] for g in trainee.optimizer.param_groups if g["role"] == "output"]
    assert set(heads) == {trainee.model[4].weight, trainee.model[6].weight}
    tasks = [changed(roles={f"{layer}.bias": "gain"}) for layer in (0, 4, 0)]
    first, other, again = (fingerprint(task, 0) for task in tasks)
    assert first == again != other


def late_start():
    """Its loss is switched on at the eighth step."""

    def train():
        for step in range(30):
            yield *points(16, step), float(step >= 7)

    def loss(model, batch):
        return mse(model, batch) * (batch[2] if model.training else 1)

    return changed(train=train, loss=loss)


def overfits():
    noise = [(points(16, 0)[0], points(16, 1)[1])]
    return changed(train=noise, steps=90, clip=None, model=lambda: nn.Sequential(*wide_layers()))


def wide_layers():
    return nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 1)


def assert_plays_as_a_plain_loop(batch, path, seeds, rtol):
    """Each slot's controls, guards and final loss. Returns the first slot's controller."""
    actor = checkpoint.actor_of(checkpoint.load(path))
    batch.reset({i: np.random.default_rng(0) for i in range(len(seeds))}, dict(enumerate(seeds)))
    memories = [actor.initial_state(1) for _ in seeds]
    while running := [i for i, episode in batch.episodes.items() if not episode.done]:
        actions = {}
        for i in running:
            (actions[i],), memories[i] = actor.act(batch.episodes[i].observation[None], memories[i])
        batch.step(actions)

    for seed, ours in zip(seeds, batch.episodes.values(), strict=True):
        task = ours.task
        steered = methods.pilot if task.traits.is_pilot else methods.pilot_lr
        start = functools.partial(steered, task, checkpoint=path)
        model, method, _, _ = train(task, seed, start, task.validations)
        both = ours.controller, method.scheduler._controller
        events = [[(e["step"], e["reason"], e.get("guards")) for e in c.history] for c in both]
        assert events[0] == events[1]
        tables = [
            [[s.rate, *s.factors, s.momentum or 0, s.weight_decay or 0] for s in c.replay()]
            for c in both
        ]
        np.testing.assert_allclose(*tables, rtol=rtol)
        assert task.score(model, "val").loss == pytest.approx(ours.val_loss, rel=rtol)
    return batch.episodes[0].controller


@pytest.mark.parametrize(
    ("task", "sign"),
    [
        ("own_tasks:regression", "decision"),
        ("own_tasks:nesterov", "decision"),
        ("own_tasks:overruled", "decision"),
        ("test_tasks:late_start", "wait"),
        ("test_tasks:overfits", "ceiling"),
    ],
)
def test_an_episode_and_a_plain_loop_get_the_same_signals_and_guards(task, sign, tmp_path):
    options = {"controls": "all", "max_steps": 6, "initial_lr": 1e-3, "action_range": 2.0}
    torch.manual_seed(0)
    path = lively_checkpoint(tmp_path / "c.dat", PILOT, **options)
    batch = EpisodeBatch(PILOT, 1, "cpu", {"task": task} | options)
    ours = assert_plays_as_a_plain_loop(batch, path, [5], rtol=1e-5)
    assert np.ptp([[*step.factors, step.momentum] for step in ours.replay()], axis=0).min() > 0.01
    assert sign in str(ours.history)
    assert ours.validation.values


OPTIMIZERS = {
    "pilot": Pilot,
    "adam": torch.optim.Adam,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "plain sgd": torch.optim.SGD,
    "radam": torch.optim.RAdam,
    "adadelta": torch.optim.Adadelta,
}


@pytest.mark.filterwarnings("ignore:.*pilot")
@pytest.mark.parametrize(
    ("optimizer", "trainee"),
    [
        *((name, "own") for name in OPTIMIZERS),
        *((name, "resident") for name in ("pilot", "adam", "sgd", "plain sgd")),
        *((name, "stacked") for name in ("adam", "sgd", "plain sgd")),
        ("sgd", "resident convnet"),
    ],
)
def test_a_controller_is_trained_on_exactly_what_it_is_deployed_on(optimizer, trainee):
    path = checkpoint.shipped_for("all", optimizer == "pilot")
    settings = checkpoint.load(path)["settings"]
    options = {key: settings[key] for key in ("controls", "max_steps", "action_range")}
    assert settings["initial_lr"] is None  # so SGD and RAdam start with a probe
    if trainee == "own":
        options["task"] = changed(optimizer=OPTIMIZERS[optimizer], clip=0.1, steps=60)
    else:
        options |= {"architecture": "lenet5" if "convnet" in trainee else "mlp", "val_size": 100}
        options |= {"trainee_optimizer": optimizer.split()[-1], "steps": 30, "val_freq": 30}
    seeds = [5, 6] if trainee == "stacked" else [5]
    batch = EpisodeBatch(PILOT, len(seeds), "cpu", options)
    (tasks,) = batch.tasks.values()
    if trainee != "own" and optimizer == "plain sgd":
        tasks[0] = dataclasses.replace(tasks[0], optimizer=OptimizerSpec("sgd", momentum=0.0))
    ours = assert_plays_as_a_plain_loop(batch, path, seeds, 1e-4 if trainee == "own" else 5e-3)
    kind = {"own": PlainTrainee, "stacked": Stack}.get(trainee, Trainee)
    assert type(batch.trainee_rows[0][0]) is kind
    assert (ours.history[1]["reason"] == "wait") == (optimizer not in ("pilot", "adam"))


SHARED = network()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": SHARED}, "model is a Sequential; give a function"),
        ({"model": lambda: SHARED}, "share weights.*deepcopy"),
        ({"model": lambda: None}, "returned NoneType"),
        ({"model": lambda: network().requires_grad_(False)}, "Unfreeze"),
        ({"loss": nn.MSELoss()}, "loss is a MSELoss; give a function"),
        ({"loss": lambda model, batch: model(batch)}, r"loss\(model, batch\) fails at test_tasks"),
        ({"loss": lambda model, batch: model(batch[0])}, r"shape \(16, 1\). Return its mean"),
        ({"loss": lambda model, batch: model(batch[0]).sum().item()}, "returned a float"),
        ({"loss": lambda model, batch: model(batch[0]).sum().detach()}, "no gradient"),
        ({"loss": lambda model, batch: model(batch[0]).sum() * torch.nan}, "nan before any"),
        ({"optimizer": torch.optim.SGD(SHARED.parameters())}, "optimizer is a SGD"),
        ({"optimizer": lambda groups: torch.optim.SGD(SHARED.parameters())}, "other weights"),
        ({"train": iter([points(4, 0)])}, "train is an iterator"),
        ({"train": []}, "train: it yields no batches"),
        ({"val": [(torch.ones(2, 3), torch.ones(2, 1))]}, "on held-out data fails at own_tasks"),
        ({"metric": lambda model, batch: {"accuracy": 1}}, "returned a dict. Return one number"),
        ({"metric": lambda model, batch: batch[7]}, r"metric\(model, batch\) fails at test_tasks"),
        ({"roles": {"absent": "output"}}, "param_groups.*absent"),
        ({"maximize": True}, "maximize is for a metric"),
        ({"steps": 0, "clip": -1}, "(?s)steps is 0.*clip is -1"),
    ],
)
def test_a_mistake_gets_one_message(parts, message):
    with pytest.raises(UserError, match=message):
        gymnasium.make(PILOT, task=lambda: changed(**parts))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("own_tasks", "Write module:function"),
        ("own_tasks:absent", "no function 'absent'"),
        ("own_tasks:network", "must return a lrpilot.Task, not a Sequential"),
    ],
)
def test_a_wrong_name_gets_one_message(task, message):
    with pytest.raises(UserError, match=message):
        gymnasium.make(PILOT, task=task)
