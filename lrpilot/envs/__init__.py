"""The Gymnasium environments. Registering them imports nothing heavy."""

import gymnasium

from lrpilot.control.formulations import CONTINUOUS, DISCRETE, ENV_IDS, PILOT

__all__ = ["CONTINUOUS", "DISCRETE", "ENV_IDS", "PILOT", "register"]


def register() -> None:
    for env_id in ENV_IDS:
        gymnasium.register(
            env_id,
            entry_point="lrpilot.envs.single:LearningRateEnv",
            vector_entry_point="lrpilot.envs.vector:LearningRateVectorEnv",
            kwargs={"formulation": env_id},
        )
