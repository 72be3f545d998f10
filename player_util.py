"""The agent: acts in a vector environment, and collects rollouts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from lrpilot.control.actor import Actor
from lrpilot.rl.held_noise import HeldNoise
from lrpilot.rl.rollout import Rollout, side_by_side

_REPORTED = ("val_loss", "train_loss", "objective", "diverged")  # by our environments


class Agent:
    """For environments that reset on the step after an end, as Gymnasium's do by default.

    `on_episode` gets each finished episode's record. `keep_going` is asked before every step.
    `on_step` gets the share of the episodes that has been played, or 0. Without `rng` the agent
    acts without noise. With `held`, groups explore by that, and not afresh at each step.
    """

    def __init__(
        self,
        actor: Actor,
        env: VectorEnv,
        rng: np.random.Generator | None = None,
        on_episode: Callable[[dict[str, float]], None] = lambda record: None,
        keep_going: Callable[[], bool] = lambda: True,
        on_step: Callable[[float], None] = lambda share: None,
        held: HeldNoise | None = None,
    ) -> None:
        self.actor, self.env, self.rng = actor, env, rng
        self.on_episode, self.keep_going = on_episode, keep_going
        self.on_step, self.held = on_step, held
        self.mixes: torch.Tensor | None = None  # of `held`, while a group is played
        self.seen: list[np.ndarray] = []

    def reset(self, seeds: Sequence[int]) -> None:
        count = self.env.num_envs
        self.observations, _ = self.env.reset(seed=list(seeds))  # type: ignore[arg-type]
        self.state = self.actor.initial_state(count)
        self.fresh, self.over = np.zeros(count, bool), np.zeros(count, bool)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)

    def take_observations(self) -> np.ndarray:
        """The raw observations that were acted on while exploring, since the last call."""
        seen, self.seen = self.seen, []
        return self.actor.for_statistics(np.concatenate(seen))

    def collect(self, steps: int, whole_episodes: bool = False) -> Rollout | None:
        """Up to `steps` steps; None if there was none.

        With `whole_episodes` an environment that ends stays out, and the last ends the rollout.
        """
        start, inputs, fresh = torch.stack(self.state), [], []
        records: list[tuple[np.ndarray, ...]] = []
        while True:
            inputs.append(self.actor.normalise(self.observations))
            if self.rng is None and self.actor.spec.image:  # nothing will learn from these pixels
                inputs[:] = inputs[-1:]
            fresh.append(self.fresh)
            done = len(records) == steps or (whole_episodes and self.over.all())
            if done or not self.keep_going():
                break
            records.append(self._step(inputs[-1], whole_episodes))
        if not records:
            return None
        columns = (torch.from_numpy(np.stack(column)) for column in zip(*records, strict=True))
        return Rollout(torch.stack(inputs), torch.from_numpy(np.stack(fresh)), start, *columns)

    def play(self, seeds: Sequence[int], steps: int) -> Rollout | None:
        """One episode in each environment, of at most `steps` steps; None if interrupted."""
        self.reset(seeds)
        rollout = self.collect(steps, whole_episodes=True)
        if rollout is None or (len(rollout.rewards) < steps and not self.over.all()):
            return None
        self._end_episodes(~self.over, {})
        return rollout

    def play_group(self, seed: int, episodes: int, steps: int) -> Rollout | None:
        """Several episodes from one seed, which differ only by the policy's noise."""
        rollouts, count = [], self.env.num_envs
        mixes = self.held.draw(episodes) if self.held else None
        for first in range(0, episodes - count + 1, count):
            self.mixes = None if mixes is None else mixes[first : first + count]
            rollout = self.play([seed] * count, steps) if self.keep_going() else None
            if rollout is not None:
                rollouts.append(rollout)
        self.mixes = None
        # One episode has nothing to be measured against.
        return side_by_side(rollouts) if len(rollouts) * count > (episodes > 1) else None

    def _step(self, inputs: torch.Tensor, whole_episodes: bool) -> tuple[np.ndarray, ...]:
        with torch.no_grad():
            if self.fresh.any():
                keep = torch.from_numpy(~self.fresh)[:, None]
                self.state = (self.state[0] * keep, self.state[1] * keep)
            outputs, self.state = self.actor.step(inputs, self.state)
        if self.held is None or self.mixes is None:
            choices = self.actor.choose(outputs, self.rng, whole_episodes)
        else:
            choices = (outputs + self.held.shifts(self.actor.shapes(inputs), self.mixes)).numpy()
        valid = ~self.over
        if self.rng is not None:
            self.seen.append(self.observations[valid])
        step: Any = self.env.step(self.actor.to_action(choices))
        self.observations, rewards, terminated, truncated, info = step
        self.on_step(float(np.mean(info["progress"])) if "diverged" in info else 0.0)
        self.returns += np.where(valid, rewards, 0)
        self.lengths += valid
        ended = valid & (terminated | truncated)
        self._end_episodes(ended, info)
        if whole_episodes:
            self.over = self.over | ended
        else:
            self.fresh, self.over = self.over, ended
        return choices, rewards.astype(np.float32), valid, terminated, truncated

    def _end_episodes(self, ended: np.ndarray, info: dict[str, Any]) -> None:
        for i in ended.nonzero()[0]:
            record = {"reward": float(self.returns[i]), "length": int(self.lengths[i])}
            reported = [key for key in _REPORTED if key in info and "val_loss" in info]
            self.on_episode(record | {key: float(info[key][i]) for key in reported})
            self.returns[i] = self.lengths[i] = 0
