"""The Gymnasium environments. Registering them imports nothing heavy."""

import gymnasium

PILOT = "LRPilot-v0"
DISCRETE = "AdaptiveLearningRate-v0"
CONTINUOUS = "AdaptiveLearningRateContinuous-v0"
ENV_IDS = (PILOT, DISCRETE, CONTINUOUS)


def register() -> None:
    for env_id in ENV_IDS:
        gymnasium.register(
            env_id,
            entry_point="lrpilot.envs.single:LearningRateEnv",
            vector_entry_point="lrpilot.envs.vector:LearningRateVectorEnv",
            kwargs={"formulation": env_id},
        )
