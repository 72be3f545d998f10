"""N trainees as one native Gymnasium vector environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lrpilot.envs import PILOT
from lrpilot.envs.batch import EpisodeBatch


class LearningRateVectorEnv(VectorEnv):
    """Slot i behaves as a single environment with seed `seed + i`.

    With `tensors=True` it returns tensors on its device; it accepts them always. With autoreset
    disabled, a finished slot rests until it is reset: it repeats its end with a reward of 0.
    """

    def __init__(
        self,
        num_envs: int = 1,
        formulation: str = PILOT,
        device: Any = "cpu",
        tensors: bool = False,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: None = None,
        **options: Any,
    ) -> None:
        self.num_envs, self.tensors = num_envs, tensors
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"render_modes": [], "autoreset_mode": self.autoreset_mode}
        self.batch = EpisodeBatch(formulation, num_envs, device, options)
        self.single_observation_space, self.single_action_space = self.batch.spaces
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.rngs = [seeding.np_random()[0] for _ in range(num_envs)]

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        slots = range(self.num_envs)
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = [int(seed) + i for i in slots]
        seeds = [None] * self.num_envs if seed is None else seed
        mask = (options or {}).get("reset_mask", [True] * self.num_envs)
        if len(seeds) != self.num_envs or len(mask) != self.num_envs:
            raise ValueError(
                f"Give one seed, and one mask entry, for each of {self.num_envs} envs."
            )
        if not all(mask):
            self._started()
        chosen = [i for i in slots if mask[i]]
        for i in chosen:
            if (value := seeds[i]) is not None:
                self.rngs[i] = seeding.np_random(int(value))[0]
        self.batch.reset({i: self.rngs[i] for i in chosen})
        return self._observations(), self._infos({}, chosen)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        episodes, slots = self._started().episodes, range(self.num_envs)
        actions = actions.detach().cpu().numpy() if torch.is_tensor(actions) else actions
        if len(actions) != self.num_envs:
            raise ValueError(f"Got {len(actions)} actions for {self.num_envs} environments.")
        running = [not episodes[i].done for i in slots]
        self.batch.step({i: actions[i] for i in slots if running[i]})
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            self.batch.reset({i: self.rngs[i] for i in slots if not running[i]})
        rewards = np.array([episodes[i].reward if running[i] else 0.0 for i in slots])
        terminated = np.array([episodes[i].terminated for i in slots])
        truncated = np.array([episodes[i].truncated for i in slots])
        infos: dict[str, Any] = {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP:
            ended = [i for i in slots if episodes[i].done]
            for i in ended:
                final = {"final_obs": self._out(episodes[i].observation)}
                infos = self._add_info(infos, final | {"final_info": episodes[i].info}, i)
            self.batch.reset({i: self.rngs[i] for i in ended})
        outcome = (self._out(rewards), self._out(terminated), self._out(truncated))
        return self._observations(), *outcome, self._infos(infos, slots)

    def _observations(self) -> Any:
        episodes = self.batch.episodes
        return self._out(np.stack([episodes[i].observation for i in range(self.num_envs)]))

    def _infos(self, infos: dict[str, Any], slots: Sequence[int]) -> dict[str, Any]:
        for i in slots:
            infos = self._add_info(infos, self.batch.episodes[i].info, i)
        return infos

    def _out(self, array: np.ndarray) -> Any:
        if not self.tensors:
            return array
        tensor = torch.from_numpy(array)
        if self.batch.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.batch.device, non_blocking=True)

    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """Each trainee's loss and accuracy on the test data."""
        losses, accuracies = np.array(self._started().test()).T
        return losses, accuracies

    def trainee_state_dict(self, index: int) -> dict[str, torch.Tensor]:
        """One trainee's weights. They load into the stock model."""
        trainees, row = self._started().trainee_rows[index]
        return trainees.state_dict(row)

    def set_task(self, index: int | None = None, **settings: Any) -> None:
        """Change the options of one slot, or of all, from its next reset on."""
        self.batch.set_task(range(self.num_envs) if index is None else [index], settings)

    def _started(self) -> EpisodeBatch:
        if len(self.batch.trainee_rows) < self.num_envs:
            raise ResetNeeded("There are no trainees yet. Call reset() for all of them.")
        return self.batch

    def close_extras(self, **kwargs: Any) -> None:
        self.batch.close()
