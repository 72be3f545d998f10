"""The actor-critics: the package's actor, and the critic that only training needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lrpilot.checkpoint import action_shape
from lrpilot.control.actor import Actor, ActorSpec, mlp_encoder
from lrpilot.control.rules import SHAPES
from lrpilot.control.stats import RunningStats
from lrpilot.rl.rollout import Rollout


class Replay(NamedTuple):
    """A rollout under the current weights."""

    log_probs: Tensor  # [T, N]
    entropy: Tensor  # [T, N]
    squared_mean: Tensor  # [T, N]: of a continuous action, before squashing
    values: Tensor  # [T + 1, N]


class ActorCritic(nn.Module):
    """The critic's values are in standard deviations of `returns`, so no reward scale is tuned.

    It reads the LSTM's memory but does not train it: value errors would swamp the policy's signal.
    Pixels are the exception, where the values help the encoder to learn to see.
    `writers` is the number of processes that will update the running statistics.
    """

    encoder: str

    def __init__(
        self,
        num_inputs: int | Sequence[int],
        action_space: spaces.Space,
        hidden_size: int = 64,
        writers: int = 1,
        **names: Any,
    ) -> None:
        """`num_inputs` is a vector's length, or an image's channels, height and width.

        `names` are the actor's `features` and `controls`, where it has them, and `forgets`.
        """
        super().__init__()
        image = list(num_inputs) if isinstance(num_inputs, Sequence) else None
        size = int(np.prod(num_inputs))
        fields: dict[str, Any] = action_shape(action_space) | names
        spec = ActorSpec(self.encoder, size, hidden_size=hidden_size, image=image, **fields)
        self.actor = Actor(spec, writers)
        self.critic = mlp_encoder(hidden_size if image else size + hidden_size, hidden_size)
        self.critic.append(last := nn.Linear(hidden_size, 1))
        self.returns = RunningStats(1, writers)
        if spec.has_shapes:
            # By shape over time: the share of an episode's lead that is still to be won or lost.
            self.lead_weights = nn.Parameter(torch.zeros(len(SHAPES)))
            nn.init.zeros_(last.weight)

    @property
    def direct_weights(self) -> list[nn.Parameter]:
        """A few numbers that act directly, and so take far longer steps than the networks."""
        return [self.actor.curves, self.lead_weights] if self.actor.spec.has_shapes else []

    def forward(self, rollout: Rollout) -> Replay:
        return self.unroll(rollout)[1]

    def unroll(self, rollout: Rollout) -> tuple[Tensor, Replay]:
        """The actor's outputs, as [T, N, actions], and what follows from them."""
        state = (rollout.state[0], rollout.state[1])
        outputs, memory = self.actor.unroll(rollout.inputs, state, rollout.fresh)
        seen = memory if self.actor.spec.image else torch.cat([rollout.inputs, memory.detach()], 2)
        values = self.critic(seen)[..., 0]
        log_probs, entropy = self.actor.log_prob_and_entropy(outputs[:-1], rollout.choices)
        squared_mean = outputs[:-1].square().mean(dim=2) * (not self.actor.discrete)
        return outputs[:-1], Replay(log_probs, entropy, squared_mean, values)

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
    """Convolutions along a vector, or over an image, before the LSTM."""

    encoder = "CONV"


MODELS = {"MLP": A3C_MLP, "CONV": A3C_CONV}
