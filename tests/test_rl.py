"""Returns and losses against their literal formulas, and rollouts against what really happened."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import settings

from environment import create_env, create_vector_env
from lrpilot.errors import UserError
from lrpilot.rl.losses import a3c_terms, ppo_terms
from lrpilot.rl.returns import discounted_returns, gae, group_advantages
from lrpilot.run.progress import Reporter, SharedProgress
from main import build_model, build_optimizers
from model import A3C_CONV, A3C_MLP
from player_util import Agent
from test import evaluate
from train import Worker, train, update_on_rollout


def random_steps(seed, steps=9, count=4):
    generator = torch.Generator().manual_seed(seed)
    rewards, values = (torch.randn(n, count, generator=generator) for n in (steps, steps + 1))
    return rewards, values, *(torch.rand(2, steps, count, generator=generator) < 0.15)


@pytest.mark.parametrize("seed", range(10))
def test_gae_and_returns_equal_the_literal_sums(seed):
    r, v, terminated, truncated = random_steps(seed)
    gamma, tau = 0.9, 0.8
    advantages, returns = torch.zeros_like(r), torch.zeros_like(r)
    for t, n in np.ndindex(r.shape):
        for k in range(t, len(r)):
            ahead = 0 if terminated[k, n] else v[k + 1, n]
            advantages[t, n] += (gamma * tau) ** (k - t) * (r[k, n] + gamma * ahead - v[k, n])
            returns[t, n] += gamma ** (k - t) * r[k, n]
            if terminated[k, n] or truncated[k, n] or k == len(r) - 1:
                returns[t, n] += gamma ** (k - t + 1) * ahead
                break
    torch.testing.assert_close(gae(r, v, terminated, truncated, gamma, tau), advantages)
    torch.testing.assert_close(discounted_returns(r, v, terminated, truncated, gamma), returns)
    torch.testing.assert_close(gae(r, v, terminated, truncated, gamma, 1.0) + v[:-1], returns)


def test_group_advantages_ignore_what_the_task_decides():
    rewards, values, _, _ = random_steps(0)
    valid = torch.ones_like(rewards, dtype=torch.bool)
    shifted = group_advantages(rewards + torch.randn(9, 1), values + 3, valid, 1.0, 0.9)
    torch.testing.assert_close(shifted, group_advantages(rewards, values, valid, 1.0, 0.9))
    valid[4:, 0] = False
    totals = (rewards * valid).sum(0)
    first = group_advantages(rewards, 0 * values, valid, 1.0, 1.0)[0]
    torch.testing.assert_close(first, (totals - totals.mean()) / (totals.std(correction=0) + 0.05))


def test_ppo_terms_equal_the_literal_formulas():
    new, values, raw, targets, old, old_values = torch.randn(6, 50, dtype=torch.float64)
    terms = ppo_terms(new, values, raw, targets, old, old_values, clip=0.2)
    expected = dict.fromkeys(terms, 0.0)
    for i in range(50):
        ratio, advantage = math.exp(new[i] - old[i]), (raw[i] - raw.mean()) / raw.std()
        near = old_values[i] + min(max(values[i] - old_values[i], -0.2), 0.2)
        expected["policy_loss"] -= min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        expected["value_loss"] += max((values[i] - targets[i]) ** 2, (near - targets[i]) ** 2) / 2
        expected["approx_kl"] += ratio - 1 - math.log(ratio)
        expected["clip_fraction"] += not 0.8 <= ratio <= 1.2
    for name, total in expected.items():
        assert float(terms[name]) == pytest.approx(float(total) / 50, rel=1e-5)


@pytest.mark.parametrize("kind", [A3C_MLP, A3C_CONV])
def test_replay_gives_the_outputs_that_were_acted_on(kind):
    env = create_vector_env("CartPole-v1", settings(), 4)
    model, acted, episodes = kind(4, env.single_action_space), [], []
    model.actor.head.weight.data.mul_(50)
    player = Agent(model.actor, env, np.random.default_rng(0), episodes.append)
    player.reset(range(4))
    first = player.collect(25)
    hook = model.actor.head.register_forward_hook(lambda layer, x, y: acted.append(y))
    rollout = player.collect(60)
    hook.remove()
    assert rollout.fresh.any()
    assert rollout.state.any()
    expected = model.actor.log_prob_and_entropy(torch.stack(acted), rollout.choices)[0]
    torch.testing.assert_close(model(rollout).log_probs, expected)
    index = torch.tensor([3, 1])
    torch.testing.assert_close(model(rollout.columns(index)).log_probs, expected[:, index])
    # CartPole pays 1 for every real step, and nothing for the step that resets it.
    assert torch.equal(rollout.valid, rollout.rewards == 1)
    steps = int(first.valid.sum() + rollout.valid.sum())
    assert sum(episode["reward"] for episode in episodes) + player.returns.sum() == steps


def test_the_update_gets_clipped_rewards_and_the_record_the_real_ones(monkeypatch):
    args, rewards = settings(env="Pendulum-v1", rew_clip=0.01, max_episodes=1), []
    monkeypatch.setitem(
        train.__globals__, "descend", lambda _, rollout, *rest: rewards.append(rollout.rewards)
    )
    model, reporter, records = build_model(args), Reporter(SharedProgress(args)), []
    reporter.pipe = SimpleNamespace(send=records.extend)
    train(0, args, model, build_optimizers(args, model)[0], reporter)
    assert float(torch.cat(rewards).min()) == pytest.approx(-0.01)
    assert records[0]["reward"] < -100


def test_a_time_limit_bootstraps(monkeypatch):
    args = settings(env="Pendulum-v1", gamma=0.5)
    model = build_model(args)
    player = Agent(model.actor, create_vector_env(args.env, args, 1), np.random.default_rng(0))
    player.reset([0])
    rollout = player.collect(203)
    assert rollout.truncated[199]
    assert not rollout.valid[200]
    model.critic.register_forward_hook(lambda *_: torch.arange(204.0)[:, None, None])
    targets = []
    monkeypatch.setitem(
        train.__globals__, "descend", lambda *arguments: targets.append(arguments[-1])
    )
    update_on_rollout(Worker(args, model, model, None, Reporter(None), None), rollout)
    assert float(targets[0][199]) == pytest.approx(float(rollout.rewards[199]) + 0.5 * 200)


def test_the_noise_floor_and_the_bounds():
    model = A3C_MLP(3, spaces.Box(np.float32([-2, 0, -np.inf]), np.float32([2, 1, np.inf])))
    model.actor.noise.data.fill_(-1e4)
    assert 0 <= model.actor.log_prob_and_entropy(torch.zeros(3), torch.zeros(3))[1] < 0.01
    actions = model.actor.to_action(np.float32([[50, -50, 50], [0, 0, 0]]))
    np.testing.assert_allclose(actions, [[2, 0, 50], [0, 0.5, 0]])


class Recall(gymnasium.Env):
    """Shows a sign, hides it, and then pays for repeating it. Guessing scores 0."""

    observation_space = spaces.Dict({"x": spaces.Box(-1, 1, (1,)), "time": spaces.Discrete(3)})

    def __init__(self, action_space, poison=False):
        self.action_space, self.poison = action_space, poison

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return {"x": np.float32([self.sign]), "time": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        guess = 2 * (action - 5) - 1 if np.ndim(action) == 0 else action.item()
        reward = float(self.sign * guess) * (self.time == 2)
        if self.poison and self.np_random.random() < 0.002:
            reward = math.nan
        return {"x": np.float32([0]), "time": self.time}, reward, self.time == 2, False, {}


CHOICE, DIAL = spaces.Discrete(2, start=5), spaces.Box(-1, 1, (1, 1))
for name, options in {
    "Choice": {"action_space": CHOICE},
    "Dial": {"action_space": DIAL},
    "Poisoned": {"action_space": CHOICE, "poison": True},
    "Switches": {"action_space": spaces.MultiBinary(2)},
}.items():
    gymnasium.register(f"Recall{name}-v0", Recall, kwargs=options, disable_env_checker=True)


def learn(name, tested_on=None, **given):
    defaults = {"num_envs": 8, "num_steps": 6, "max_episodes": 2500, "lr": 5e-3, "hidden_size": 16}
    args = settings(env=f"Recall{name}-v0", **(defaults | given))
    model = build_model(args)
    reporter = Reporter(SharedProgress(args))
    train(0, args, model, build_optimizers(args, model)[0], reporter)
    model.actor.refresh()
    env = create_vector_env(f"Recall{tested_on or name}-v0", args, 20)
    score = evaluate(model.actor, env, range(200))["reward_mean"]
    return score, reporter.progress.totals()


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("Choice", {}),
        ("Dial", {}),
        ("Choice", {"model": "CONV", "optimizer": "RMSprop", "gae": False}),
        ("Dial", {"model": "CONV", "amsgrad": True}),
        ("Choice", {"algo": "ppo", "max_episodes": 800, "anneal_lr": True}),
        ("Dial", {"algo": "ppo", "max_episodes": 800, "gae": False}),
    ],
)
def test_it_learns_a_task_that_needs_memory(name, given):
    assert learn(name, **given)[0] > 0.8


def test_negative_control_the_same_run_with_a_flipped_sign_unlearns(monkeypatch):
    monkeypatch.setitem(train.__globals__, "a3c_terms", lambda p, v, a, t: a3c_terms(p, v, -a, t))
    assert learn("Choice")[0] < -0.8


def test_fresh_noise_is_mirrored_in_pairs():
    actor, outputs = A3C_MLP(3, spaces.Box(-1, 1, (2,))).actor, torch.ones(4, 2)
    noise = actor.choose(outputs, np.random.default_rng(0), mirrored=True) - 1
    np.testing.assert_allclose(noise[1::2], -noise[::2], atol=1e-6)
    assert abs(noise[0] - noise[2]).min() > 0.01


def test_updates_that_are_not_finite_are_dropped_and_counted():
    score, totals = learn("Poisoned", tested_on="Choice")
    assert totals["dropped"] > 0
    assert totals["updates"] > 10 * totals["dropped"]
    assert score > 0.8


def test_spaces_that_cannot_train_are_refused():
    with pytest.raises(UserError, match="Box or a Discrete"):
        create_env("RecallSwitches-v0", settings())
