"""The actor-critics: the package's actor, and the critic that only training needs."""

from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lrpilot.control.actor import Actor, ActorSpec, mlp_encoder
from lrpilot.control.stats import RunningStats
from lrpilot.rl.held_noise import held_log_probs
from lrpilot.rl.rollout import Rollout


class Replay(NamedTuple):
    """A rollout under the current weights."""

    log_probs: Tensor  # [T, N]
    entropy: Tensor  # [T, N]
    effort: Tensor  # [T, N]: the square of a continuous action's mean, before squashing
    values: Tensor  # [T + 1, N]


class ActorCritic(nn.Module):
    """The critic's values are in standard deviations of `returns`, so no reward scale is tuned.

    It reads the LSTM's memory but does not train it: value errors would swamp the policy's signal.
    `writers` is the number of processes that will update the running statistics.
    """

    encoder: str
    held_std: Tensor | None = None  # see `held_noise.spreads`; None is fresh noise

    def __init__(
        self,
        num_inputs: int,
        action_space: spaces.Space,
        hidden_size: int = 64,
        writers: int = 1,
        curves_at: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(action_space, spaces.Box):
            low, high = action_space.low.ravel().tolist(), action_space.high.ravel().tolist()
            spec = ActorSpec(self.encoder, num_inputs, len(low), hidden_size, low, high, curves_at)
        else:
            assert isinstance(action_space, spaces.Discrete)
            spec = ActorSpec(self.encoder, num_inputs, int(action_space.n), hidden_size)
        self.actor = Actor(spec, writers)
        self.critic = mlp_encoder(num_inputs + hidden_size, hidden_size)
        self.critic.append(nn.Linear(hidden_size, 1))
        self.returns = RunningStats(1, writers)

    def forward(self, rollout: Rollout) -> Replay:
        state = (rollout.state[0], rollout.state[1])
        outputs, memory = self.actor.unroll(rollout.inputs, state, rollout.fresh)
        values = self.critic(torch.cat([rollout.inputs, memory.detach()], dim=2))[..., 0]
        log_probs, entropy = self.actor.log_prob_and_entropy(outputs[:-1], rollout.choices)
        effort = outputs[:-1].square().mean(dim=2) * (not self.actor.discrete)
        if self.held_std is not None:  # an episode is one choice, which each of its steps carries
            shapes, shifts = self.actor.shapes(rollout.inputs[:-1]), rollout.choices - outputs[:-1]
            whole = held_log_probs(shapes, shifts, rollout.valid, self.held_std)
            log_probs, entropy = whole.expand_as(log_probs), torch.zeros_like(entropy)
            effort = outputs[:-1, :, 1:].square().mean(dim=2)  # the level has to climb
        return Replay(log_probs, entropy, effort, values)

    @torch.no_grad()
    def pull(self, shared: "ActorCritic") -> None:
        """Copy the shared weights and statistics."""
        for mine, theirs in zip(self.parameters(), shared.parameters(), strict=True):
            mine.copy_(theirs)
        self.actor.normaliser.rows.copy_(shared.actor.normaliser.rows)
        self.returns.rows.copy_(shared.returns.rows)
        self.actor.refresh()


class A3C_MLP(ActorCritic):
    """Two dense layers before the LSTM."""

    encoder = "MLP"


class A3C_CONV(ActorCritic):
    """Convolutions along the observation before the LSTM."""

    encoder = "CONV"


MODELS = {"MLP": A3C_MLP, "CONV": A3C_CONV}
