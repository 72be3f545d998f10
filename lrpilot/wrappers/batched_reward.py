"""Rewards from one network, called once for all sub-environments."""

import copy
import functools
import itertools
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import nn

from lrpilot.errors import UserError
from lrpilot.wrappers.base import Reset, Step, autoreset_mode, ended, reset_mask
from lrpilot.wrappers.nested import in_kind, map_leaves


class BatchedReward(VectorWrapper):
    """Replaces the rewards with `network(observations)`, of shape [n] or [n, 1].

    The network sees the observations that the actions led to, and with `with_actions` the actions
    as a second argument. It runs on its own device, in eval mode and without gradients.
    With `when="episode"` only an episode's last observation is scored, and other steps earn 0.
    The environment's own rewards are kept in `info["env_reward"]`.
    """

    def __init__(
        self,
        env: VectorEnv,
        network: nn.Module,
        *,
        when: Literal["step", "episode"] = "step",
        with_actions: bool = False,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise UserError("BatchedReward needs a vector environment: see spawn_cpu_envs")
        if when not in ("step", "episode"):
            raise UserError(f"when must be 'step' or 'episode', not {when!r}")
        super().__init__(env)
        self.network = network
        self.when = when
        self.with_actions = with_actions
        self._autoreset = autoreset_mode(env)
        self._over = np.zeros(self.num_envs, dtype=bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        mask = reset_mask(options, self.num_envs)
        result = self.env.reset(seed=seed, options=options)
        self._over[mask] = False
        return result

    def step(self, actions: Any) -> Step:
        observations, own_rewards, terminated, truncated, info = self.env.step(actions)
        done = ended(terminated, truncated)
        # Where the episode was already over, this step only reset it or repeated its end.
        scored = ~self._over & (done | (self.when == "step"))
        self._over = done & (self._autoreset is not AutoresetMode.SAME_STEP)

        rewards = np.zeros(self.num_envs)
        if scored.any():
            inputs = [self._reached(observations, done, info)]
            if self.with_actions:
                inputs.append(actions)
            rewards[scored] = self._score(tuple(inputs), scored)
        info = {**info, "env_reward": own_rewards, "_env_reward": np.ones_like(done)}
        return observations, in_kind(rewards, own_rewards), terminated, truncated, info

    def _reached(self, observations: Any, done: np.ndarray, info: dict[str, Any]) -> Any:
        """The batch, with the last observation of an episode in place of the next one's first."""
        if self._autoreset is not AutoresetMode.SAME_STEP or not done.any():
            return observations
        reached = copy.deepcopy(observations)
        for i in np.flatnonzero(done).tolist():
            map_leaves(functools.partial(_set_row, i), reached, info["final_obs"][i])
        return reached

    @torch.no_grad()
    def _score(self, inputs: tuple[Any, ...], rows: np.ndarray) -> np.ndarray:
        # Looked up at each call, because the owner may move or cast the network between steps.
        state = itertools.chain(self.network.parameters(), self.network.buffers())
        like = next((tensor for tensor in state if tensor.is_floating_point()), torch.empty(0))

        def to_tensor(batch: Any) -> torch.Tensor:
            tensor = batch if torch.is_tensor(batch) else torch.from_numpy(np.array(batch))
            tensor = tensor[torch.from_numpy(rows)]
            return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

        # In training mode, batch normalisation would make each reward depend on the others.
        training = [module for module in self.network.modules() if module.training]
        self.network.eval()
        try:
            rewards = self.network(*map_leaves(to_tensor, inputs))
        finally:
            for module in training:
                module.training = True

        n = int(rows.sum())
        if rewards.shape not in ((n,), (n, 1)):
            raise UserError(
                f"the reward network must return shape [{n}] or [{n}, 1] for {n} observations, "
                f"not {list(rewards.shape)}"
            )
        return rewards.reshape(n).cpu().double().numpy()


def _set_row(index: int, batch: Any, row: Any) -> None:
    batch[index] = in_kind(row, batch)
