"""The wrappers around lrpilot's own environments."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from counter_envs import DISABLED, NEXT, SAME
from torch import nn

from lrpilot.errors import UserError
from lrpilot.wrappers import BatchedReward, EnvDataset, EpisodeLimit, MultiTaskEnvironment

SMALL = {"architecture": "mlp", "max_steps": 2, "update_freq": 2, "val_size": 50}
TASKS = [{"architecture": "mlp", "batch_size": 8}, {"architecture": "lenet5", "batch_size": 4}]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_vec(mode, **options):
    return gym.make_vec("LRPilot-v0", 2, autoreset_mode=mode, **SMALL, **options)


def is_convolutional(weights):
    return any(tensor.ndim == 4 for tensor in weights.values())


def test_a_single_trainee_changes_its_architecture():
    env = MultiTaskEnvironment(gym.make("AdaptiveLearningRate-v0", **SMALL), TASKS)
    for expected in (False, True, False):
        env.reset()
        env.step(2)
        assert is_convolutional(env.unwrapped.trainee_state_dict()) == expected


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_each_label_names_the_trainee_in_its_slot(mode):
    env = MultiTaskEnvironment(make_vec(mode), TASKS, add_task_id=True)
    env.reset(seed=0)
    seen = set()
    for _ in range(5):
        observation = env.step(env.action_space.sample())[0]
        assert observation in env.observation_space
        labels = observation["task_labels"].tolist()
        assert [is_convolutional(env.unwrapped.trainee_state_dict(i)) for i in (0, 1)] == labels
        seen.add(tuple(labels))
    assert seen == {(0, 1), (1, 0)}


def test_a_bad_task_fails_before_its_turn():
    with pytest.raises(UserError, match="batch"):
        MultiTaskEnvironment(make_vec(NEXT), [{"batch_size": size} for size in (4, 8, -1)])


def test_a_resting_slot_ends_only_once():
    envs = make_vec(DISABLED)
    network = nn.Linear(envs.single_observation_space.shape[0], 1)
    env = EpisodeLimit(BatchedReward(envs, network, when="episode"), 3)
    env.reset(seed=0)
    rewards = [env.step(np.zeros((2, 1)))[1] for _ in range(4)]
    assert np.count_nonzero(rewards) == env.count == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_tensors_stay_tensors_and_equal_the_arrays(mode, device):
    class Reward(nn.Module):
        def forward(self, observations):
            return observations["x"].sum(1) + observations["task_labels"]

    def play(tensors):
        envs = make_vec(mode, tensors=tensors, device=device)
        tasks = [{"batch_size": 8}, {"batch_size": 16}]
        envs = BatchedReward(MultiTaskEnvironment(envs, tasks, add_task_id=True), Reward())
        dataset = EpisodeLimit(EnvDataset(envs), 4)
        dataset.reset(seed=0)
        actions = torch.zeros(2, 1, device=device)
        return [(batch["task_labels"], dataset.send(actions)) for batch in dataset]

    for tensors, arrays in zip(play(True), play(False), strict=True):
        for tensor, array in zip(tensors, arrays, strict=True):
            assert tensor.device.type == device
            np.testing.assert_allclose(tensor.cpu(), array, rtol=1e-3, atol=1e-3)
