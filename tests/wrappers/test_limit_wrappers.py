import pickle

import gymnasium as gym
import numpy as np
import pytest
from counter_envs import NEXT, SAME, Counter, counters
from gymnasium.error import ClosedEnvironmentError
from gymnasium.utils.env_checker import check_env

from lrpilot.errors import UserError
from lrpilot.wrappers import EpisodeLimit, ObservationLimit

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_closed(env, reason):
    assert env.is_closed
    with pytest.raises(ClosedEnvironmentError, match=reason):
        env.reset()
    with pytest.raises(ClosedEnvironmentError, match=reason):
        env.step(env.action_space.sample())


def test_a_single_environment_closes_with_its_last_episode():
    env = EpisodeLimit(gym.wrappers.TimeLimit(Counter(5), 2), max_episodes=3)
    for _ in range(3):
        env.reset()
        env.step(0)
        assert not env.is_closed
        assert env.step(0)[3]
    assert_closed(env, "max_episodes=3")
    env.close()
    assert env.unwrapped.closes == 1


@pytest.mark.parametrize(("mode", "steps"), [(NEXT, 7), (SAME, 6)])
def test_episodes_of_all_sub_environments_count(mode, steps):
    env = EpisodeLimit(counters([2, 3], mode), max_episodes=4)
    env.reset()
    for _ in range(steps):
        assert not env.is_closed
        env.step(np.zeros(2, int))
    assert_closed(env, "max_episodes=4")
    assert env.unwrapped.closed


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_abandoned_episodes_warn_and_count(mode):
    env = EpisodeLimit(counters([1, 5, 5], mode), max_episodes=3)
    env.reset()
    env.reset()
    env.step(np.zeros(3, int))
    with pytest.warns(RuntimeWarning, match="abandons 2 unfinished"):
        env.reset()
    assert env.is_closed


def test_an_automatic_reset_starts_no_episode_that_could_be_abandoned():
    env = EpisodeLimit(counters([1]), max_episodes=5)
    env.reset()
    env.step([0])
    env.step([0])
    env.reset()
    assert env.count == 1


def test_a_partial_reset_abandons_only_what_it_touches():
    env = EpisodeLimit(counters([1, 5, 5]), max_episodes=9)
    env.reset()
    env.step(np.zeros(3, int))
    with pytest.warns(RuntimeWarning, match="abandons 1 unfinished"):
        env.reset(options={"reset_mask": np.array([True, True, False])})
    assert env.count == 2


@pytest.mark.parametrize("n", [None, 1, 4])
@pytest.mark.parametrize("extra", [0, 1])
def test_observations_count_by_the_batch_and_from_resets(n, extra):
    env = ObservationLimit(counters([9] * n) if n else Counter(9), 3 * (n or 1) + extra)
    env.reset()
    env.step(env.action_space.sample())
    assert not env.is_closed
    env.reset()
    if extra:
        assert not env.is_closed
        env.step(env.action_space.sample())
    assert_closed(env, "max_steps")


def test_an_outer_limit_knows_that_an_inner_one_has_closed():
    env = EpisodeLimit(gym.Wrapper(ObservationLimit(Counter(), 1)), 5)
    env.reset()
    assert_closed(env, "max_steps=1")


def test_closing_by_hand():
    env = EpisodeLimit(counters([3]), 5)
    env.close()
    assert_closed(env, "is closed")


def test_gymnasium_takes_them_for_its_own_wrappers():
    single = EpisodeLimit(gym.make("CartPole-v1"), 100)
    vector = EpisodeLimit(gym.make_vec("CartPole-v1", 2), 100)
    assert isinstance(single, EpisodeLimit)
    assert isinstance(vector, EpisodeLimit)
    assert gym.wrappers.RecordEpisodeStatistics(single).spec.make().env.limit == 100
    assert gym.wrappers.vector.RecordEpisodeStatistics(vector).reset()[0].shape == (2, 4)
    with pytest.warns(UserWarning, match="unwrapped"):
        check_env(ObservationLimit(Counter(), 100), skip_render_check=True, skip_close_check=True)


def test_a_pickled_copy_keeps_its_count():
    env = ObservationLimit(Counter(), 2)
    env.reset()
    copy = pickle.loads(pickle.dumps(env))
    copy.step(0)
    assert copy.is_closed
    assert not env.is_closed


@pytest.mark.parametrize("wrapper", [EpisodeLimit, ObservationLimit])
@pytest.mark.parametrize("limit", [0, -1, 2.5, None, True])
def test_bad_limits_are_refused(wrapper, limit):
    with pytest.raises(UserError, match="positive integer"):
        wrapper(Counter(), limit)
