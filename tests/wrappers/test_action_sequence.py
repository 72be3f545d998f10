import gymnasium as gym
import numpy as np
import pytest
from counter_envs import Counter, counters

from lrpilot.errors import UserError
from lrpilot.wrappers import ActionSequence


def test_a_sequence_equals_its_steps():
    plain, env = gym.make("Pendulum-v1"), ActionSequence(gym.make("Pendulum-v1"), 4)
    plain.reset(seed=0)
    env.reset(seed=0)
    actions = env.action_space.sample()
    assert actions.shape == (4, 1)
    steps = [plain.step(action) for action in actions]
    observation, reward, *_ = env.step(actions)
    np.testing.assert_array_equal(observation, steps[-1][0])
    assert reward == pytest.approx(sum(step[1] for step in steps))


@pytest.mark.parametrize(("length", "flags"), [(2, (True, False)), (9, (False, True))])
def test_the_end_of_an_episode_cuts_it_short(length, flags):
    inner = Counter(length)
    env = ActionSequence(inner if flags[0] else gym.wrappers.TimeLimit(inner, 2), 3)
    env.reset()
    assert env.step(np.array([1, 2, 4]))[1:] == (3.0, *flags, {"actions_played": 2})


def test_it_can_be_vectorised():
    env = gym.vector.SyncVectorEnv([lambda n=n: ActionSequence(Counter(n), 3) for n in (2, 9)])
    env.reset()
    _, rewards, _, _, info = env.step(np.array([[1, 2, 4], [1, 2, 4]]))
    assert rewards.tolist() == [3, 7]
    assert info["actions_played"].tolist() == [2, 3]


def test_bad_use_is_refused():
    with pytest.raises(UserError, match="around each"):
        ActionSequence(counters([3]), 2)
    with pytest.raises(UserError, match="positive"):
        ActionSequence(Counter(), 0)
    with pytest.raises(UserError, match="3 actions, got 2"):
        ActionSequence(Counter(), 3).step(np.array([1, 2]))
