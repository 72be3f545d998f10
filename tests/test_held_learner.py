"""The default learner: its noise, the credit that it gives, and what it can learn."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from own_tasks import changed, points
from support import make, make_vec, settings

import train
from environment import create_vector_env
from lrpilot import param_groups
from lrpilot.control.controls import ACTIONS, ROLES
from lrpilot.control.guards import Band
from lrpilot.control.rules import ALL_FEATURES
from lrpilot.envs import PILOT
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.playing import play
from lrpilot.rl.held_noise import HeldNoise, in_effect, spreads
from lrpilot.rl.returns import group_advantages, leads, stretch_advantages
from lrpilot.run.options import EXPLORED
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import env_keywords
from lrpilot.tasks.family.draw import draw_task
from main import build_model, build_optimizers
from player_util import Agent
from test import evaluate

STD = spreads(EXPLORED)


def played(stretches=1, episodes=4):
    args = settings(task=changed(), controls="all", max_steps=8, stretches=stretches)
    model, rng = build_model(args), np.random.default_rng(0)
    held, env = HeldNoise(STD, rng, stretches), create_vector_env(PILOT, args, 1, "cpu", True)
    return model, held, Agent(model.actor, env, rng, held=held).play_group(0, episodes, 8)


@pytest.mark.parametrize("stretches", [1, 3])
def test_the_noise_is_mirrored_held_and_recovered(stretches):
    model, held, rollout = played(stretches)
    shapes = model.actor.shapes(rollout.inputs[:-1])
    shifts, stretch = rollout.choices - model.unroll(rollout)[0], held.stretch(shapes)
    torch.testing.assert_close(shifts[:, ::2], -shifts[:, 1::2])
    by_role = shifts[:, 0, ACTIONS.index("input") :]
    changes = (by_role[1:] - by_role[:-1]).norm(dim=1) > 1e-4
    assert torch.equal(changes, stretch[1:, 0] != stretch[:-1, 0])
    assert changes.sum() == stretches - 1
    assert shifts[0, 0].norm() > 0.1 < (shifts[0, 0] - shifts[0, 2]).norm()
    size = (held.std > 0).sum() / stretches  # each draw has the typical length
    log_probs = held.log_probs(shapes, shifts, rollout.valid)
    torch.testing.assert_close(log_probs, (-size / 2).expand_as(log_probs), rtol=2e-2, atol=0)


@pytest.mark.parametrize("roles", [True, False])
def test_every_control_in_effect_teaches_the_lstm_and_no_other(roles):
    task = dataclasses.replace(draw_task(7), roles=roles, steps=20)
    args, rng = settings(task=changed(), controls="all", max_steps=5), np.random.default_rng(0)
    model, env = build_model(args), make_vec(2, task=task, controls="all", max_steps=5)
    held = HeldNoise(STD, rng)
    rollout = Agent(model.actor, env, rng, held=held).play_group(0, 2, 5)
    own = {group["role"] for group in param_groups(task.new_model(0))} | {"momentum"}
    assert own < {*ROLES, "momentum"}
    wanted = [name.startswith("level") or (roles and name in own) for name in ACTIONS]
    assert in_effect(rollout.inputs[:-1], rollout.valid).tolist() == [wanted] * 2
    head = model.actor.head.weight
    for i, taught in enumerate(wanted):
        outputs, replay = model.unroll(rollout)
        alone = outputs.where(torch.arange(len(ACTIONS)) == i, outputs.detach())
        model.unroll, whole = lambda _, result=(alone, replay): result, model.unroll
        log_prob = train.replay_held(model, held, rollout).log_probs[0, 0]
        gradients = torch.autograd.grad(log_prob, [model.actor.lstm.weight_hh, head])
        assert [bool(gradient.any()) for gradient in gradients] == [taught] * 2
        model.unroll = whole


def test_the_shapes_learn_only_where_the_noise_explores():
    args = settings(task=changed(), controls="all", max_steps=3, max_episodes=6, explore=["shape"])
    model = build_model(args)
    train.train(0, args, model, build_optimizers(args, model)[0])
    assert torch.equal(model.actor.curves != 0, spreads(["shape"]) > 0)


def test_a_stretch_is_credited_with_the_lead_that_it_adds():
    stretch = torch.tensor([0, 0, 0, 1, 2, 2])[:, None].expand(-1, 2)
    valid, rewards = torch.ones(6, 2, dtype=torch.bool), torch.zeros(6, 2)
    rewards[2, 0], rewards[5, 0] = 0.4, -0.3  # three quarters of the first lead are lost at the end
    unit = 2 * (0.05 + 0.05)  # twice the group's spread and its floor

    def credit(values, tau):
        advantages, weights = stretch_advantages(rewards, values, valid, stretch, 1.0, tau)
        torch.testing.assert_close(weights[:, 0], torch.tensor([2.0, 2, 2, 6, 3, 3]))
        return (advantages[[0, 3, 4], 0] * unit).tolist()

    assert credit(torch.zeros(7, 2), 1.0) == pytest.approx([0.1, -0.3, -0.3])
    assert credit(-0.75 * leads(rewards, valid), 0.5) == pytest.approx([0.1, 0, 0], abs=1e-6)


@pytest.mark.parametrize("options", [{"task": changed(steps=40)}, {"architecture": "mlp"}])
def test_stretches_divide_the_return_and_leave_the_run_alone(options):
    rewards = []
    for stretches in (1, 4):
        common = {"controls": "all", "max_steps": 10, "val_freq": 10, "initial_lr": 0.01}
        env = make_vec(2, stretches=stretches, **common, **options)
        env.reset(seed=0)
        rewards.append(np.array([env.step(np.zeros((2, len(ACTIONS))))[1] for _ in range(10)]))
    assert [(each != 0).sum(0).tolist() for each in rewards] == [[1, 1], [4, 4]]
    np.testing.assert_allclose(rewards[0].sum(0), rewards[1].sum(0), rtol=1e-6)


def test_a_stretch_is_scored_on_averaged_weights(monkeypatch):
    """At this rate, which the band would lower, the present weights are mostly noise."""
    monkeypatch.setattr(Band, "highest_level", lambda *_: np.inf)
    losses = []
    for stretches in (1, 2):
        task = changed(train=[points(2, seed) for seed in range(200)], steps=200)
        env = make(task=task, controls="all", initial_lr=0.3, back_off=False, stretches=stretches)
        env.reset(seed=0)
        while (info := env.step(np.zeros(len(ACTIONS)))[4])["progress"] < 0.5:
            pass
        losses.append(info["val_loss"])
    assert losses[1] < 0.8 * losses[0]


def test_no_feature_of_length_stops_growing():
    seen = []
    for steps in (300, 3000, 30_000, 3_000_000):
        env = make(task=changed(steps=steps), controls="all")
        seen.append(env.reset(seed=0)[0][ALL_FEATURES.index("length")])
    assert np.diff(seen).min() > 0.5
    assert max(seen) < 6  # where an actor clips its inputs


class Recall(gymnasium.Env):
    """Looks like LRPilot-v0. A sign shows once, and the last offset of the level should repeat it.

    Guessing, and so any constant, earns 0 at best. Repeating it earns up to 0.1.
    """

    observation_space = spaces.Box(-9, 9, (len(ALL_FEATURES),))
    action_space = spaces.Box(-1, 1, (len(ACTIONS),))

    def observed(self):
        tilt, cue = self.time * 2 / 3 - 1, self.sign * (self.time == 0)
        features = {"constant": 1, "tilt": tilt, "bow": 1.5 * tilt**2 - 0.5, "input_step": cue}
        return np.float32([features.get(name, 0) for name in ALL_FEATURES])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return self.observed(), {}

    def step(self, action):
        self.time += 1
        earned = self.earned(action[ACTIONS.index("level_offset")]) * (self.time == 3)
        return self.observed(), earned, self.time == 3, False, {}

    def earned(self, offset):
        return 0.1 * (1 - (offset / 0.2 - self.sign) ** 2)


class Slope(Recall):
    def earned(self, offset):
        return 0.1 * offset


def trained_on(toy, monkeypatch, **given):
    """The return without noise, and the sum of the updates' estimates of their gain."""

    def vector(*_):
        return gymnasium.vector.SyncVectorEnv([toy])

    monkeypatch.setattr(train, "create_vector_env", vector)
    args = settings(task=changed(), controls="all", **{"max_episodes": 1000} | given)
    model, reporter, gains = build_model(args), Reporter(SharedProgress(args)), []
    monkeypatch.setattr(reporter, "update", lambda m, u=reporter.update: (gains.append(m), u(m)))
    train.train(0, args, model, build_optimizers(args, model)[0], reporter)
    model.actor.refresh()
    score = evaluate(model.actor, vector(), range(40))["reward_mean"]
    return score, sum(metrics["gain_rate"] for metrics in gains)


def test_the_default_update_learns_what_only_memory_can(monkeypatch):
    assert trained_on(Recall, monkeypatch)[0] > 0.07


@pytest.mark.parametrize(
    "given", [{"lr": 1e-12}, {"memory": False}], ids=["constants", "no memory"]
)
def test_negative_controls_miss_it(given, monkeypatch):
    assert trained_on(Recall, monkeypatch, **given)[0] < 0.015


def test_the_updates_estimate_what_they_gain(monkeypatch):
    score, estimate = trained_on(Slope, monkeypatch, max_episodes=120, curve_lr=0.01)
    assert score > 0.01
    assert estimate == pytest.approx(score, rel=0.4)


def learned_ratio(**given):
    """The loss after training from scratch, over that before."""
    task = changed(train=[points(32, seed) for seed in range(15)], val=[points(100, 1)], steps=15)
    args = settings(task=task, from_scratch=True, **{"initial_lr": 3e-3, "max_steps": 3} | given)
    model, batch = build_model(args), EpisodeBatch(PILOT, 1, "cpu", env_keywords(PILOT, args))
    before = [play(batch, seed, model.actor)["loss"] for seed in range(4)]
    train.train(0, args, model, build_optimizers(args, model)[0])
    model.actor.refresh()
    return sum(play(batch, seed, model.actor)["loss"] for seed in range(4)) / sum(before)


# Two stretches need a fourth decision.
CRITIC = {"controls": "all", "max_episodes": 40, "stretches": 2, "max_steps": 4}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "given",
    [
        {"controls": "all", "max_episodes": 40},
        {"controls": "all", "max_episodes": 40, "algo": "ppo"},
        CRITIC,
        CRITIC | {"algo": "ppo"},
        {"controls": "level", "max_episodes": 80, "lr": 3e-3},
    ],
    ids=["default", "ppo", "critic", "critic with ppo", "fresh noise"],
)
def test_the_grouped_update_learns_and_a_flipped_sign_does_not(given, sign, monkeypatch):
    monkeypatch.setattr(
        train, "stretch_advantages", lambda r, *rest: stretch_advantages(sign * r, *rest)
    )
    monkeypatch.setattr(train, "group_advantages", lambda *a: sign * group_advantages(*a))
    ratio = learned_ratio(**given)
    assert ratio < 0.7 if sign > 0 else ratio > 1
