import copy
import gc
import io
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scheduler_runs import Stumbling, through_a_file
from support import ROOT, lively_checkpoint, make, swept
from torch import nn

from lrpilot import PilotLR, checkpoint
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.control.stored import check_state, controls_of
from lrpilot.envs import DISCRETE, ENV_IDS
from lrpilot.errors import UserError
from lrpilot.tasks.examples import BatchOrder


class Loop:
    """A small regression whose batch depends on the step alone."""

    def __init__(self, lr=1e-3, steps=120, width=32, data_seed=0, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1))
        groups = [
            {"params": self.model[0].parameters(), "lr": lr / 4},
            {"params": self.model[2].parameters()},
        ]
        self.optimizer = torch.optim.Adam(groups, lr, foreach=False)
        self.data_seed, self.rates = data_seed, []
        self.scheduler = PilotLR(self.optimizer, steps, **options)

    def loss(self):
        seed = self.scheduler.last_epoch + 1000 * self.data_seed
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
        return F.mse_loss(self.model(x), (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3])

    def run(self, steps, report=lambda scheduler, loss: scheduler.step(loss)):
        for _ in range(steps):
            self.rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
            loss = self.loss()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            report(self.scheduler, loss)
        return self


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_the_same_rates_as_the_environment(env_id, tmp_path):
    options = {"max_steps": 10, "update_freq": 4, "initial_lr": 1e-4}
    path = lively_checkpoint(tmp_path / "c.dat", env_id, **options)
    actor, env = checkpoint.actor_of(checkpoint.load(path)), make(env_id, fast=False, **options)
    observation, _ = env.reset(seed=0)
    bank, memory = env.unwrapped.batch, actor.initial_state(1)
    task, model = bank.trainee_rows[0][0].task, copy.deepcopy(bank.trainee_rows[0][0].model)
    order = copy.deepcopy(bank.trainee_rows[0][0].orders[0])
    for _ in range(10):
        action, memory = actor.act(observation[None], memory)
        observation = env.step(action[0])[0]
    expected = [controls.rate for controls in bank.episodes[0].controller.replay()]

    def validate():
        score = task.score(model, "val")
        return score.loss, torch.cat(score.outputs)

    optimizer, rates = torch.optim.Adam(model.parameters(), lr=0.5), []
    scheduler = PilotLR(optimizer, 40, checkpoint=path, validate=validate)
    for index, _ in torch.tensor(order.take(40)):
        rates.append(optimizer.param_groups[0]["lr"])
        x, y = task.data.train.batch(index)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)
    assert len({entry["level"] for entry in scheduler.history}) > 3
    np.testing.assert_allclose(rates, expected, rtol=1e-3)


def test_the_shipped_controller_is_near_the_best_of_a_sweep():
    """And so far ahead of its own starting rate, which is the negative control."""
    task = make(max_steps=30, update_freq=8, val_size=1000).unwrapped.batch.tasks.popitem()[1][0]

    def final_loss(rate):
        model = task.new_model(0)
        optimizer = torch.optim.Adam(model.parameters(), rate or 1.0)
        pilot = None if rate else PilotLR(optimizer, 240)
        for step, (index, _) in enumerate(torch.tensor(BatchOrder(9000, 32, 0).take(240))):
            if rate:
                optimizer.param_groups[0]["lr"] = rate * warmup_and_decay(step, 240)
            x, y = task.data.train.batch(index)
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if pilot:
                pilot.step(loss)
        return task.score(model, "val").loss

    best = swept("mlp on clothes", (1e-3, 3e-3, 1e-2, 3e-2), final_loss)
    assert final_loss(None) < 1.1 * best < final_loss(1e-5)
    assert checkpoint.SHIPPED.stat().st_size < 1_000_000


def test_the_optimizers_rate_only_sets_ratios():
    low, high = (np.array(Loop(lr).run(120).rates) for lr in (1e-5, 0.1))
    np.testing.assert_array_equal(low, high)
    np.testing.assert_allclose(low[:, 0], low[:, 1] / 4)
    assert isinstance(Loop().scheduler, torch.optim.lr_scheduler.LRScheduler)


def test_a_group_can_be_added_mid_run_and_the_cap_holds():
    loop = Loop(max_lr=2e-3).run(30)
    for lr in (5e-4, 1.0):
        loop.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 3))], "lr": lr})
    rates = np.array(loop.run(90).rates[31:])
    np.testing.assert_allclose(rates[:, 2], rates[:, 1] / 2)
    assert rates.max() == 2e-3
    assert loop.scheduler.get_last_lr() == [group["lr"] for group in loop.optimizer.param_groups]


@pytest.fixture(scope="module")
def unbroken():
    return Loop().run(120)


@pytest.mark.parametrize("order", ["optimizer scheduler", "scheduler optimizer"])
@pytest.mark.parametrize("stop", [0, 1, 29, 30, 50, 120])
def test_resuming_gives_the_rates_of_an_unbroken_run(unbroken, order, stop):
    first, second = Loop().run(stop), Loop(lr=0.3)
    for name in ["model", *order.split()]:
        getattr(second, name).load_state_dict(through_a_file(getattr(first, name).state_dict()))
    assert first.rates + second.run(120 - stop).rates == unbroken.rates
    assert second.scheduler.history == unbroken.scheduler.history


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_format_resumes(version):
    saved = torch.load(ROOT / f"tests/files/scheduler-format-{version}.pt", weights_only=True)
    assert saved["scheduler"]["format"] == version
    loop = Loop()
    for name in ("model", "optimizer", "scheduler"):
        getattr(loop, name).load_state_dict(saved[name])
    np.testing.assert_allclose(loop.run(len(saved["rates"])).rates, saved["rates"], rtol=1e-2)
    with pytest.raises(UserError, match="newer format"):
        loop.scheduler.load_state_dict(saved["scheduler"] | {"format": 99})


def test_a_tensor_rate_is_updated_in_place():
    loop = Loop(lr=torch.tensor(1e-3))
    tensor = loop.optimizer.param_groups[1]["lr"]
    np.testing.assert_allclose(loop.run(12).rates, Loop().run(12).rates, rtol=1e-2)
    assert loop.optimizer.param_groups[1]["lr"] is tensor


def test_progress_follows_real_optimizer_steps():
    def once_a_process(scheduler, loss):
        for _ in range(4):
            scheduler.step(loss)

    def observed(scheduler, loss):
        scheduler.observe(loss.item())
        scheduler.step()

    expected = Loop().run(60).rates
    assert Loop().run(60, once_a_process).rates == expected
    assert Loop().run(60, observed).rates == expected


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_and_infinite_losses_corrupt_nothing(fused):
    loop, scaler = Loop(), torch.amp.GradScaler("cpu")
    loop.optimizer = torch.optim.Adam(loop.model.parameters(), fused=fused)
    loop.scheduler = PilotLR(loop.optimizer, 120)
    for step in range(120):
        loss = loop.loss() * (math.inf if step % 9 == 0 else 1)
        loop.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(loop.optimizer)
        scaler.update()
        loop.scheduler.step(loss)
        assert 0 < loop.optimizer.param_groups[0]["lr"] < 1
    assert loop.scheduler.last_epoch == 106
    assert check_state(loop.scheduler.state_dict())["memory"].isfinite().all()
    assert loop.loss() < 0.5


def test_backing_off_when_the_loss_blows_up():
    loops = [Loop(), Loop()]
    for loop, back_off in zip(loops, (True, False), strict=True):
        loop.optimizer = Stumbling(loop.model.parameters(), wrong_rates={142: 1.0})
        loop.scheduler = PilotLR(loop.optimizer, 2000, back_off=back_off)
        loop.run(146)
    steps = [[e["step"] for e in x.scheduler.history if e["reason"] == "back-off"] for x in loops]
    assert steps == [[145], []]
    assert loops[0].rates[:145] == loops[1].rates[:145]
    *_, before, cut = (entry["level"] for entry in loops[0].scheduler.history)
    assert cut <= before / 4
    assert loops[0].rates[145] < loops[1].rates[145]  # which the band alone has lowered
    replayed = controls_of(loops[0].run(40).scheduler.state_dict())
    assert [[controls.rate] for controls in replayed] == loops[0].rates


def test_past_the_end_the_last_rate_holds_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = Loop(steps=20).run(20)
        assert not caught
        loop.run(30)
    assert len(caught) == 1
    assert loop.rates[19:] == [loop.rates[19]] * 31


def test_never_getting_a_loss_is_reported():
    with pytest.warns(UserWarning, match="not been given the loss") as caught:
        loop = Loop().run(120, lambda scheduler, loss: scheduler.step())
    assert len(caught) == 1
    assert np.isfinite(loop.rates).all()


@pytest.mark.parametrize("steps", [1, 2, 29])
def test_short_runs_and_negative_losses(steps):
    loop = Loop(steps=steps).run(steps, lambda scheduler, loss: scheduler.step(loss - 1.2))
    assert len([entry for entry in loop.scheduler.history if entry["action"] is not None]) == steps
    assert np.isfinite(loop.rates).all()


def test_its_memory_does_not_grow_with_the_model_and_it_lets_go():
    sizes = []
    for width in (32, 50_000):
        buffer, loop = io.BytesIO(), Loop(width=width).run(5)
        torch.save(loop.scheduler.state_dict(), buffer)
        sizes.append(buffer.tell())
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
    del loop.scheduler
    gc.collect()
    assert not loop.optimizer._optimizer_step_post_hooks


def test_it_leaves_the_global_random_state_alone():
    optimizer = Loop().optimizer
    before = torch.get_rng_state()
    PilotLR(optimizer, 10)
    assert torch.equal(torch.get_rng_state(), before)


def test_bad_arguments(tmp_path):
    for options, message in [
        ({"steps": 0}, "total_steps is 0"),
        ({"max_lr": -1}, "max_lr is -1"),
        ({"checkpoint": tmp_path / "none.dat"}, "Cannot read"),
        ({"checkpoint": lively_checkpoint(tmp_path / "a.dat", DISCRETE)}, "Pass validate="),
        ({"checkpoint": lively_checkpoint(tmp_path / "b.dat", "CartPole-v1")}, "CartPole"),
    ]:
        with pytest.raises(UserError, match=message):
            Loop(**options)
