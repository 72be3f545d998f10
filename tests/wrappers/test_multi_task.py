from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from counter_envs import NEXT, SAME, Counter, Tasked, counters, factories
from gymnasium.vector import SyncVectorEnv

from lrpilot.errors import UserError
from lrpilot.wrappers import MultiTaskEnvironment, ObservationLimit, spawn_cpu_envs

LEVELS = np.array([10, 20, 30])
TASKS = {
    Counter: [{"level": level} for level in LEVELS],
    Tasked: [{"next_level": level} for level in LEVELS],
}


def labelled(env, kind=Counter, **options):
    return MultiTaskEnvironment(env, TASKS[kind], add_task_id=True, add_task_info=True, **options)


def trace(env, seed=0, steps=9):
    """The labels at each call, after checking them against the level really played."""
    results = [env.reset(seed=seed)] + [env.step(np.zeros(2, int)) for _ in range(steps)]
    for observation, *_, info in results:
        assert observation in env.observation_space
        levels = LEVELS[observation["task_labels"]].tolist()
        assert observation["x"][:, 1].tolist() == levels
        assert [next(iter(task.values())) for task in info["task"]] == levels
        for i in np.flatnonzero(info.get("_final_obs", [])):
            final = info["final_obs"][i]
            assert final in env.single_observation_space
            assert final["x"][1] == LEVELS[final["task_labels"]] != 0
            assert list(info["final_info"]["task"][i].values()) == [final["x"][1]]
    return [result[0]["task_labels"].tolist() for result in results]


@pytest.mark.parametrize("kind", TASKS)
def test_tasks_take_turns(kind):
    env = labelled(kind(), kind, episodes_per_task=2)
    for expected in [0, 0, 1, 1, 2, 2, 0]:
        for observation, *_, info in (env.reset(), env.step(0)):
            assert observation in env.observation_space
            assert observation["task_labels"] == env.task_id == expected
            assert observation["x"][1] == LEVELS[expected]
            assert info["task"] == TASKS[kind][expected]


def test_by_default_observations_and_info_are_untouched():
    env = MultiTaskEnvironment(Counter(), TASKS[Counter])
    observation, info = env.reset()
    assert (observation.tolist(), info) == ([0, 10], {})
    assert env.observation_space == env.unwrapped.observation_space


@pytest.mark.parametrize("order", ["cycle", "random"])
@pytest.mark.parametrize(("kind", "mode"), [(Counter, NEXT), (Tasked, NEXT), (Tasked, SAME)])
def test_around_the_vector_equals_around_each_sub_environment(kind, mode, order):
    outside = labelled(counters([2, 3], mode, kind), kind, order=order)
    inside = SyncVectorEnv(
        [lambda n=n: labelled(kind(n), kind, order=order) for n in (2, 3)], autoreset_mode=mode
    )
    assert outside.observation_space == inside.observation_space
    assert outside.single_observation_space == inside.single_observation_space
    labels = trace(outside, seed=4, steps=30)
    assert labels == trace(inside, seed=4, steps=30) == trace(outside, seed=[4, 5], steps=30)
    assert labels != trace(outside, seed=5, steps=30)
    assert set(np.ravel(labels)) == {0, 1, 2}


@pytest.mark.parametrize(("kind", "mode"), [(Counter, NEXT), (Tasked, SAME)])
def test_subprocesses_get_their_own_tasks(kind, mode):
    with closing(spawn_cpu_envs(factories([2, 3], kind), autoreset_mode=mode)) as envs:
        assert trace(labelled(envs, kind)) == trace(labelled(counters([2, 3], mode, kind), kind))


def test_attributes_with_same_step_resets_warn_and_hold_from_the_first_step():
    with pytest.warns(UserWarning, match="around each sub-environment"):
        env = MultiTaskEnvironment(counters([9], SAME), [{"length": 1}, {"length": 3}])
    env.reset()
    assert [env.step([0])[2].item() for _ in range(5)] == [True, False, False, True, True]


def test_the_native_cart_pole_gets_a_gravity_for_each_pole():
    tasks = [{"gravity": 0}, {"gravity": 50.5}]
    env = MultiTaskEnvironment(gym.make_vec("CartPole-v1", 2), tasks)
    start, _ = env.reset(seed=0)
    after = env.step(np.zeros(2, int))[0]
    for i, task in enumerate(tasks):
        single = gym.make("CartPole-v1").unwrapped
        single.gravity, single.state = task["gravity"], start[i]
        np.testing.assert_allclose(after[i], single.step(0)[0], atol=1e-6)


def test_an_attribute_that_a_task_leaves_out_is_restored():
    env = MultiTaskEnvironment(gym.make("CartPole-v1"), [{"length": 2.0}, {"gravity": 1.0}, {}])
    seen = [env.reset() and (env.unwrapped.length, env.unwrapped.gravity) for _ in range(3)]
    assert seen == [(2.0, 9.8), (0.5, 1.0), (0.5, 9.8)]


def test_settings_of_mixed_types_survive_vectorising():
    tasks = [{"note": 1}, {"note": 0.5}, {"note": "epoch"}]

    def make():
        env = Counter()
        env.note = None
        return MultiTaskEnvironment(env, tasks, add_task_info=True)

    assert list(SyncVectorEnv([make] * 3).reset(seed=0)[1]["task"]) == tasks


def test_a_partial_reset_moves_on_only_what_it_touches():
    env = labelled(counters([9, 9]))
    env.reset()
    observation, _ = env.reset(options={"reset_mask": np.array([False, True])})
    assert observation["task_labels"].tolist() == [0, 2]
    assert env.unwrapped.get_attr("level") == (10, 30)


def test_a_limit_inside_may_close_the_subprocesses():
    env = labelled(ObservationLimit(spawn_cpu_envs([Tasked]), 1), Tasked)
    assert env.reset()[0]["x"].tolist() == [[0, 10]]
    assert env.is_closed


@pytest.mark.parametrize(
    ("env", "tasks", "options", "message"),
    [
        (Counter(), [], {}, "one or more"),
        (Counter(), {"level": 1}, {}, "dicts"),
        (Counter(), [{"levle": 1}], {}, "no attribute 'levle'"),
        (counters([1]), [{"levle": 1}], {}, "no attribute 'levle'"),
        (Tasked(), [{"next_level": 1}, {}], {}, "same settings"),
        (Counter(), [{}], {"order": "sorted"}, "'sorted'"),
        (Counter(), [{}], {"episodes_per_task": 0}, "positive"),
    ],
)
def test_bad_settings_are_refused(env, tasks, options, message):
    with pytest.raises(UserError, match=message):
        MultiTaskEnvironment(env, tasks, **options)
