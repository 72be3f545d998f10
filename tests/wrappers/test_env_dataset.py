import gymnasium as gym
import numpy as np
import pytest
import torch
from counter_envs import DISABLED, NEXT, SAME, Counter, counters
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from torch.utils.data import DataLoader

from lrpilot.errors import UserError
from lrpilot.wrappers import EnvDataset, EpisodeLimit, ObservationLimit

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ORDERS = {
    "outside": lambda limit, env, n: EnvDataset(limit(env, n)),
    "inside": lambda limit, env, n: limit(EnvDataset(env), n),
    "inside two": lambda limit, env, n: ObservationLimit(limit(EnvDataset(env), n), 99),
}


@pytest.fixture(params=ORDERS)
def limited(request):
    return ORDERS[request.param]


def test_iteration_runs_through_episodes_to_the_limit(limited):
    dataset = limited(EpisodeLimit, Counter(2), 3)
    seen = [(x[0], dataset.send(i), dataset.terminated) for i, x in enumerate(dataset)]
    assert seen == [(i % 2, i, i % 2 == 1) for i in range(6)]
    assert dataset.is_closed
    with pytest.raises(ClosedEnvironmentError):
        dataset.send(0)
    with pytest.raises(ClosedEnvironmentError):
        list(dataset)


def test_the_batch_that_reaches_an_observation_limit_is_kept_but_not_yielded(limited):
    dataset = limited(ObservationLimit, counters([9, 9]), 8)
    rewards = [dataset.send(np.array([1, 2])).tolist() for _ in dataset]
    assert rewards == [[1, 2]] * 3
    assert dataset.observation[:, 0].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (NEXT, [[0, 0], [1, 1], [2, 2]]),
        (SAME, [[0, 0], [1, 1], [0, 2]]),
        (DISABLED, [[0, 0], [1, 1], [0, 2]]),
    ],
)
def test_vector_environments_in_every_autoreset_mode(limited, mode, expected):
    dataset = limited(EpisodeLimit, counters([2, 3], mode), 2)
    seen = []
    for batch in dataset:
        seen.append(batch[:, 0].tolist())
        dataset.send(np.zeros(2, int))
    assert seen == expected


def test_a_data_loader_gives_tensors_and_send_takes_them(limited):
    dataset = limited(EpisodeLimit, Counter(3), 1)
    loader = DataLoader(dataset, batch_size=None)
    assert [dataset.send(x[0].long()) for x in loader] == [0, 1, 2]


def test_a_tensor_can_be_the_action_of_a_tabular_environment():
    dataset = EnvDataset(gym.make("FrozenLake-v1", is_slippery=False))
    dataset.reset()
    dataset.send(torch.tensor(2))
    assert dataset.observation == 1


def test_iteration_carries_on_from_a_seeded_reset_or_a_break():
    dataset = EnvDataset(gym.make("CartPole-v1"))
    first, _ = dataset.reset(seed=3)
    assert next(iter(dataset)) is first
    second = dataset.step(0)[0]
    assert next(iter(dataset)) is second


def test_every_observation_needs_an_answer():
    with pytest.raises(UserError, match="send"):
        list(EnvDataset(Counter()))


def test_every_answer_needs_an_observation():
    dataset = EnvDataset(Counter(1))
    with pytest.raises(ResetNeeded):
        dataset.send(0)
    next(iter(dataset))
    dataset.send(0)
    with pytest.raises(ResetNeeded):
        dataset.send(0)


def test_data_loader_workers_are_refused(monkeypatch):
    monkeypatch.setattr("lrpilot.wrappers.dataset.get_worker_info", object)
    with pytest.raises(UserError, match="num_workers=0"):
        next(iter(EnvDataset(Counter())))
