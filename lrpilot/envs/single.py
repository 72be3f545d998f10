"""One trainee as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from torch import Tensor

from lrpilot.envs import PILOT
from lrpilot.envs.batch import EpisodeBatch


class LearningRateEnv(gymnasium.Env):
    """`formulation` is one of the three ids. `EnvOptions` lists the other keywords."""

    def __init__(
        self,
        formulation: str = PILOT,
        device: Any = "cpu",
        render_mode: None = None,
        **options: Any,
    ) -> None:
        self.batch = EpisodeBatch(formulation, 1, device, options)
        self.observation_space, self.action_space = self.batch.spaces

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch.reset({0: self.np_random})
        return self.batch.episodes[0].observation.copy(), self.batch.episodes[0].info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        episode = self._started().episodes[0]
        if episode.done:
            raise ResetNeeded("The episode is over. Call reset().")
        self.batch.step({0: action.detach().cpu() if isinstance(action, Tensor) else action})
        observation = episode.observation.copy()
        return observation, episode.reward, episode.terminated, episode.truncated, episode.info

    def test(self) -> tuple[float, float]:
        """The trainee's loss and accuracy on the test data."""
        return self._started().test()[0]

    def trainee_state_dict(self) -> dict[str, Tensor]:
        """The trainee's weights. They load into the stock model."""
        trainees, row = self._started().trainee_rows[0]
        return trainees.state_dict(row)

    def set_task(self, **settings: Any) -> None:
        """Change options, such as the data set or the architecture, from the next reset on."""
        self.batch.set_task([0], settings)

    def _started(self) -> EpisodeBatch:
        if not self.batch.trainee_rows:
            raise ResetNeeded("There is no trainee yet. Call reset().")
        return self.batch

    def close(self) -> None:
        self.batch.close()
