"""A reward network trained along with the policy. Run it from a checkout.

The policy never sees Pendulum's reward, only the network's. The network is told only the total over
each stretch of steps, like a judge's mark for a clip, and learns how to share it among them.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the trainer's own modules

from lrpilot.rl.losses import ppo_terms
from lrpilot.rl.returns import gae
from lrpilot.rl.rollout import Rollout
from lrpilot.wrappers import BatchedReward
from model import A3C_MLP
from player_util import Agent

ENVS, STEPS = 32, 20
REWARD_SCALE = 0.05  # brings the values to about unit size


class Recorder(gym.vector.VectorWrapper):
    """Keeps what the reward network learns from."""

    def __init__(self, env: BatchedReward) -> None:
        super().__init__(env)
        self.steps: list[tuple[np.ndarray, np.ndarray]] = []

    def step(self, actions: Any) -> Any:
        observations, *_, info = result = self.env.step(actions)
        self.steps.append((observations, info["env_reward"]))
        return result

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Observations [T, N, 3] and true rewards [T, N], since the last call."""
        observations, rewards = map(np.stack, zip(*self.steps, strict=True))
        self.steps.clear()
        return torch.from_numpy(observations), torch.from_numpy(rewards).float()


def update_policy(model: A3C_MLP, optimizer: torch.optim.Optimizer, rollout: Rollout) -> None:
    valid, ends = rollout.valid, (rollout.terminated, rollout.truncated)
    with torch.no_grad():
        old = model(rollout)
    advantages = gae(REWARD_SCALE * rollout.rewards, old.values, *ends, gamma=0.95, tau=0.95)
    advantages, old_values = advantages[valid], old.values[:-1][valid]
    fixed = (advantages, old_values + advantages, old.log_probs[valid], old_values)
    for _ in range(6):
        now = model(rollout)
        terms = ppo_terms(now.log_probs[valid], now.values[:-1][valid], *fixed, clip=0.2)
        optimizer.zero_grad()
        (terms["policy_loss"] + terms["value_loss"]).backward()
        optimizer.step()


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=120)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 1))
    envs = Recorder(BatchedReward(gym.make_vec("Pendulum-v1", ENVS), network))
    model = A3C_MLP(3, envs.single_action_space)
    policy_optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    reward_optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    agent = Agent(model.actor, envs, np.random.default_rng(0))
    agent.reset(range(ENVS))

    errors, scores = [], []
    for count in range(1, args.rollouts + 1):
        rollout = agent.collect(STEPS)
        assert rollout is not None
        update_policy(model, policy_optimizer, rollout)
        model.actor.normaliser.update(0, agent.take_observations())
        model.actor.refresh()

        observations, true_rewards = envs.take()
        for _ in range(5):
            differences = (network(observations)[..., 0] - true_rewards) * rollout.valid
            loss = differences.mean(dim=0).square().mean()  # each stretch's total alone
            reward_optimizer.zero_grad()
            loss.backward()
            reward_optimizer.step()

        errors.append(differences.abs().mean().item())
        scores.append(true_rewards[rollout.valid].mean().item())
        if count % 30 == 0 or count == args.rollouts:
            print(
                f"rollout {count}: true reward {np.mean(scores[-30:]):.2f} a step, "
                f"network's error {np.mean(errors[-30:]):.2f}"
            )
    envs.close()
    return errors


if __name__ == "__main__":
    main()
