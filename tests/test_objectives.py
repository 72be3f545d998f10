"""What an episode is rewarded for: the loss, whatever its zero, or a metric."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
import torch
from own_tasks import changed, mse, points

from lrpilot.envs import DISCRETE, PILOT
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.playing import play
from lrpilot.envs.returns import DIVERGED_RETURN, RewardScale


def episode(task, rate=0.05, seed=0, **options):
    """The first info, the rewards and the last info."""
    env = gymnasium.make(PILOT, task=task, max_steps=5, initial_lr=rate, **options)
    first, rewards, done = env.reset(seed=seed)[1], [], False
    while not done:
        _, reward, done, _, last = env.step(np.zeros(1))
        rewards.append(reward)
    return first, rewards, last


def same_sign(model, batch):
    return model(batch[0]).sign() == batch[1].sign()


@pytest.mark.parametrize("constant", [0.5, 0.9, 5.0, 1000.0])
def test_a_constant_in_the_loss_does_not_swamp_the_reward(constant):
    task = changed(loss=lambda model, batch: mse(model, batch) - constant)
    (_, slow, _), (_, rewards, last) = episode(task, 1e-3), episode(task)
    assert last["val_loss"] < 0
    assert max(map(abs, rewards)) < 5
    assert 0 < sum(slow) < sum(rewards) - 0.3


@pytest.mark.parametrize("first", [-1000.0, -0.1, 0.0, 1e-6, 2.3])
@pytest.mark.parametrize("parts", [{}, {"metric": mse}, {"metric": mse, "maximize": True}])
def test_a_better_objective_never_earns_less(first, parts):
    scale, sign = RewardScale(changed(**parts)), -1 if parts.get("maximize") else 1
    scale.see(-sign, [])
    costs = first + (abs(first) or 1) * np.linspace(3, -3, 601)
    earned = [scale.earned(sign * first, sign * cost) for cost in costs]
    assert all(a <= b for a, b in itertools.pairwise(earned[:301]))
    assert all(a < b for a, b in itertools.pairwise(earned[300:]))
    assert DIVERGED_RETURN < earned[0] < 0 < earned[-1] < 9
    assert earned[300] == pytest.approx(0, abs=1e-9)


def test_a_positive_loss_earns_its_log_however_far_it_falls():
    assert RewardScale(changed()).earned(2.0, 2e-7) == pytest.approx(math.log(1e7))
    assert RewardScale(changed(metric=mse)).earned(0.9, 0.0) < 8


@pytest.mark.parametrize(
    ("metric", "maximize"),
    [
        (same_sign, True),
        (lambda model, batch: same_sign(model, batch).float().mean().item(), True),
        (lambda model, batch: (~same_sign(model, batch)).numpy().mean(), False),
        (lambda model, batch: -mse(model, batch), True),
        (lambda model, batch: int(mse(model, batch) < 0.6), True),  # from 0 to 1
    ],
)
def test_a_metric_is_the_objective(metric, maximize):
    task = changed(metric=metric, maximize=maximize)
    first, rewards, last = episode(task)
    assert (last["objective"] > first["objective"]) == maximize
    assert 0.3 < sum(rewards) < 3
    assert sum(episode(task, val_freq=5)[1]) == pytest.approx(sum(rewards))
    assert sum(episode(changed(metric=metric, maximize=not maximize))[1]) < 0
    assert last["val_loss"] == episode(changed())[2]["val_loss"]


def test_a_metric_is_a_mean_over_examples_and_is_reported_by_name():
    task = changed(metric=same_sign, maximize=True)
    model = task.new_model(0).eval()
    expected = same_sign(model, points(100, 1)).double().mean().item()
    assert task.score(model, "val").objective == pytest.approx(expected)
    played = play(EpisodeBatch(PILOT, 1, "cpu", {"task": task, "max_steps": 2}), 0)
    assert (played["objective_name"], played["maximize"]) == ("same_sign", True)
    assert 0 < played["objective"] < 1

    direct = gymnasium.make(DISCRETE, task=task)
    direct.reset(seed=0)
    _, reward, _, _, info = direct.step(2)
    assert reward == info["objective"] != -info["val_loss"]


def test_a_metric_may_be_undefined_until_the_end():
    late = changed(metric=lambda *given: (0.6 - mse(*given)).sqrt(), maximize=True)
    first, rewards, last = episode(late)
    assert (first["objective"], rewards[0], last["diverged"]) == (0, 0, False)
    assert sum(rewards) > 0
    assert sum(episode(late, 1e-6)[1]) == DIVERGED_RETURN


def test_a_loss_that_refuses_a_diverged_model_ends_only_the_episode():
    def likelihood(model, batch):
        return -torch.distributions.Normal(model(batch[0]), 1e-3).log_prob(batch[1]).mean()

    task = changed(loss=likelihood, optimizer=torch.optim.SGD, clip=None)
    assert episode(task, 10.0)[2]["diverged"]
