import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
import warm
from counter_envs import NEXT, SAME, Counter, counters, factories
from torch import nn

from lrpilot.errors import UserError
from lrpilot.wrappers import BatchedReward, spawn_cpu_envs

# Episodes of 2 and 3 steps, scored 10 + the steps taken: a reset's observation would score 10.
EXPECTED = {
    (NEXT, "step"): [[11, 11], [12, 12], [0, 13], [11, 0]],
    (SAME, "step"): [[11, 11], [12, 12], [11, 13], [12, 11]],
    (NEXT, "episode"): [[0, 0], [12, 0], [0, 13], [0, 0]],
    (SAME, "episode"): [[0, 0], [12, 0], [0, 13], [12, 0]],
}


def ten_plus_steps():
    network = nn.Linear(2, 1)
    network.load_state_dict({"weight": torch.tensor([[1.0, 0.0]]), "bias": torch.tensor([10.0])})
    return network


def play(env, steps=4):
    env.reset()
    return [env.step(np.array([1, 2]))[1].tolist() for _ in range(steps)]


@pytest.mark.parametrize(("mode", "when"), EXPECTED)
def test_true_observations_are_scored_in_one_call_a_step(mode, when):
    network, sizes = ten_plus_steps(), []
    network.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    assert play(BatchedReward(counters([2, 3], mode), network, when=when)) == EXPECTED[mode, when]
    assert sizes == [np.count_nonzero(row) for row in EXPECTED[mode, when] if any(row)]


def test_truncation_ends_an_episode_too():
    envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Counter(9), 2)] * 2)
    assert play(BatchedReward(envs, ten_plus_steps(), when="episode"), 2) == [[0, 0], [12, 12]]


def test_a_reset_by_hand_cancels_the_automatic_one():
    env = BatchedReward(counters([2, 2]), ten_plus_steps())
    play(env, 2)
    env.reset(options={"reset_mask": np.array([True, False])})
    assert env.step(np.array([1, 2]))[1].tolist() == [11, 0]


def test_dict_observations_and_actions_reach_the_network():
    class Network(nn.Module):
        def forward(self, observations, actions):
            assert (observations["x"].dtype, actions.dtype) == (torch.float32, torch.int64)
            return observations["x"][:, 0] + 100 * actions

    def make(length):
        env = Counter(length)
        space = gym.spaces.Dict(x=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, space)

    envs = gym.vector.SyncVectorEnv([lambda: make(2), lambda: make(3)], autoreset_mode=SAME)
    env = BatchedReward(envs, Network(), with_actions=True)
    assert play(env, 3) == [[101, 201], [102, 202], [101, 203]]
    assert env.step(np.array([3, 4]))[4]["env_reward"].tolist() == [3, 4]


def test_a_network_in_training_is_left_as_it_was_and_its_updates_are_used():
    network = nn.Sequential(nn.BatchNorm1d(2, eps=1e-12), nn.Dropout(), ten_plus_steps())
    network[1].eval()
    env = BatchedReward(counters([9, 9]), network)
    assert play(env, 1) == [[11, 11]]
    assert [layer.training for layer in network] == [True, False, True]
    assert network[0].num_batches_tracked == 0
    network[2].bias.data += 5
    assert play(env, 1) == [[16, 16]]


def test_bad_use_is_refused():
    with pytest.raises(UserError, match=r"not \[2, 3\]"):
        play(BatchedReward(counters([2, 3]), nn.Linear(2, 3)))
    with pytest.raises(UserError, match="vector environment"):
        BatchedReward(Counter(), ten_plus_steps())
    with pytest.raises(UserError, match="'always'"):
        BatchedReward(counters([2]), ten_plus_steps(), when="always")


def test_subprocesses_are_spawned_without_a_gpu_and_the_parent_keeps_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    seen_here = []

    def first():
        seen_here.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return Counter(2)

    with warm.cold(), closing(spawn_cpu_envs([first, Counter], autoreset_mode=SAME)) as envs:
        pids, devices, has_torch = zip(*envs.call("process"), strict=True)
        assert play(BatchedReward(envs, ten_plus_steps())) == EXPECTED[SAME, "step"]
    assert len({os.getpid(), *pids}) == 3
    assert devices == ("-1", "-1")
    assert not any(has_torch)  # a forked process would have inherited it
    assert seen_here == ["3"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("mode", "when"), [(NEXT, "step"), (SAME, "episode")])
def test_cuda_computes_the_rewards_in_the_parent_only(mode, when):
    network, devices = ten_plus_steps().cuda(), set()
    network.register_forward_hook(lambda _, inputs, output: devices.add(output.device.type))
    with closing(spawn_cpu_envs(factories([2, 3]), autoreset_mode=mode)) as envs:
        assert envs.call("gpus") == (0, 0)
        assert play(BatchedReward(envs, network, when=when)) == EXPECTED[mode, when]
    assert devices == {"cuda"}
