import math

import gymnasium
import numpy as np
import psutil
import pytest
import torch
import torchvision
from gymnasium.utils.env_checker import check_env
from support import make, make_vec

from lrpilot.envs import CONTINUOUS, DISCRETE, ENV_IDS, PILOT
from lrpilot.errors import UserError
from lrpilot.tasks.architectures import find_builder
from lrpilot.tasks.examples import AUGMENTATIONS, BatchOrder, Examples

KEEP = {PILOT: [0.0], DISCRETE: 2, CONTINUOUS: [1.0]}
UP = {PILOT: [0.5], DISCRETE: 0, CONTINUOUS: [1.05]}


def play(env, action, seed=0):
    """Observations, rewards, and the last step."""
    observations, rewards = [env.reset(seed=seed)[0]], []
    while True:
        step = env.step(np.array(action))
        observations.append(step[0])
        rewards.append(step[1])
        if step[2] or step[3]:
            return np.array(observations), rewards, step


def trainee(env):
    return env.unwrapped.batch.trainee_rows[0][0]


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_check_env(env_id):
    check_env(make(env_id).unwrapped)


def with_dropout(shape, classes):
    return torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(784, classes)
    )


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_a_seed_repeats_an_episode_and_leaves_global_randomness_alone(env_id):
    options = {"architecture": "test_envs:with_dropout", "augment": True}
    before, env = torch.get_rng_state(), make(env_id, **options)
    first, other, again = (play(env, UP[env_id], seed)[0] for seed in (3, 4, 3))
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(first, play(make(env_id, **options), UP[env_id], 3)[0])
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("architecture", ["resnet18-cifar", "lenet5", "mobilenet_v3_small"])
def test_architectures(architecture):
    env = make(architecture=architecture, max_steps=2, update_freq=1, batch_size=4, val_size=10)
    *_, (_, _, terminated, _, info) = play(env, [1.0])
    assert terminated
    assert not info["diverged"]


@pytest.mark.parametrize(
    ("has_bf16", "options", "dtype"),
    [
        (True, {}, torch.bfloat16),
        (False, {}, torch.float32),
        (True, {"controls": "level"}, torch.float32),
        (True, {"fast": False}, torch.float32),
        (True, {"precision": "fp32"}, torch.float32),
        (True, {"architecture": "lenet5"}, torch.float32),
    ],
)
def test_a_resnet_takes_bf16_where_the_processor_has_it(has_bf16, options, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    small = {"architecture": "resnet18", "controls": "all", "batch_size": 2, "val_size": 10}
    env = make(**small | options)
    assert np.isfinite(env.reset(seed=0)[0]).all()
    assert trainee(env).dtype == dtype


def precise_resnet18(shape, classes):
    """In float32, a ReLU that rounds the other way soon sends two runs apart."""
    model = find_builder("resnet18")(shape, classes).double()
    model.register_forward_pre_hook(lambda module, x: x[0].double())
    return model


@pytest.mark.parametrize("env_id", [PILOT, DISCRETE])
def test_fast_and_stock_resnet18_give_the_same_features(env_id):
    options = {"architecture": "test_envs:precise_resnet18", "max_steps": 3, "update_freq": 1}
    options |= {"val_size": 20, "batch_size": 16, "initial_lr": 1e-3}
    fast, stock = (make(env_id, fast=fast, **options) for fast in (True, False))
    observations = [play(env, KEEP[env_id])[0] for env in (fast, stock)]
    assert "SmallMapConv" in repr(trainee(fast).model)
    np.testing.assert_allclose(*observations, rtol=1e-3, atol=1e-3)
    torchvision.models.resnet18(num_classes=10).load_state_dict(fast.unwrapped.trainee_state_dict())


@pytest.mark.parametrize("val_freq", [1, 4])
def test_the_return_is_the_fall_in_log_validation_loss(val_freq):
    env = make(val_freq=val_freq)
    first = env.reset(seed=0)[1]["val_loss"]
    _, rewards, (_, _, terminated, truncated, info) = play(env, [0.6])
    assert (len(rewards), terminated, truncated) == (6, True, False)
    assert sum(rewards) == pytest.approx(math.log(first / info["val_loss"]))
    assert sum(rewards) > 0.2
    loss, accuracy = env.unwrapped.test()
    assert loss == pytest.approx(info["val_loss"], rel=0.2)
    assert accuracy > 0.3


def test_the_direct_observation_and_actions():
    env = make(DISCRETE, initial_lr=1e-3)
    env.reset(seed=0)
    for action, rate in [(0, 1.05e-3), (2, 1.05e-3), (1, 1e-3), (1, 1e-3 / 1.05)]:
        before = trainee(env).score("val").outputs.softmax(-1)
        observation, reward, _, _, info = env.step(action)
        now, weight = (
            trainee(env).score("val").outputs.softmax(-1),
            trainee(env).model[-1].weight.detach(),
        )
        spreads = [x.var(correction=0) for x in (now, now - before)]
        expected = [
            info["train_loss"],
            -reward,
            *spreads,
            weight.mean(),
            weight.var(correction=0),
            rate,
        ]
        np.testing.assert_allclose(observation, expected, rtol=1e-4)
        assert all(type(info[key]) is float for key in ("train_loss", "val_loss", "lr"))
    assert int(trainee(env).optimizer.state_dict()["state"][0]["step"]) == 12


def test_direct_rates_are_clipped_drawn_and_noisy():
    *_, (_, _, terminated, truncated, info) = play(make(CONTINUOUS, initial_lr=0.09), [9.0])
    assert (info["lr"], terminated, truncated) == (0.1, False, True)
    env = make(DISCRETE, lr_noise=True)
    assert {env.reset(seed=seed)[1]["lr"] for seed in range(20)} == {1e-2, 1e-3, 1e-4}
    first = env.reset(seed=0)[1]["lr"]
    assert env.step(2)[4]["lr"] == first
    assert 0 < abs(env.step(2)[4]["lr"] - first) < 5e-5


class Stuck(torch.nn.Linear):
    def forward(self, x):
        return 0 * super().forward(x.flatten(1))


def stuck(shape, classes):
    return Stuck(784, classes)


def test_five_equal_rewards_terminate():
    _, rewards, step = play(make(DISCRETE, architecture="test_envs:stuck", max_steps=9), 2)
    assert (len(rewards), step[2], step[3]) == (5, True, False)


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("poison", [math.nan, 1e9])
def test_diverging_is_finite_and_never_pays(env_id, poison):
    env = make(env_id, initial_lr=1e-6)
    env.reset(seed=0)
    trainee(env).model[-1].bias.data[0] = poison
    total, done = 0.0, False
    while not done:
        observation, reward, terminated, truncated, info = env.step(np.array(KEEP[env_id]))
        total, done = total + reward, terminated or truncated
        assert observation in env.observation_space
    worst_finish = -math.log(20) if env_id == PILOT else -100.0 * 6
    assert info["diverged"] == math.isnan(poison)
    assert math.isfinite(total)
    assert (total < worst_finish - 1e-6) == info["diverged"]
    assert not play(env, KEEP[env_id])[2][4]["diverged"]


def test_an_epoch_a_decision():
    env = make(DISCRETE, update_freq="epoch", batch_size=1000, val_size=1500)
    env.reset(seed=0)
    env.step(2)
    assert int(trainee(env).optimizer.state_dict()["state"][0]["step"]) == math.ceil(8500 / 1000)


def test_test_data_reaches_nothing():
    env = make()
    expected = play(env, [0.5])[:2]
    test = trainee(env).task.data.test
    labels = test.y.clone()
    try:
        test.y.zero_()
        np.testing.assert_equal(play(env, [0.5])[:2], expected)
    finally:
        test.y.copy_(labels)


def test_batches_are_full_and_cover_the_data():
    order = BatchOrder(examples=33, batch_size=8, seed=0)
    batches = np.concatenate([order.take(steps) for steps in (1, 5, 0, 27)])
    np.testing.assert_array_equal(batches, BatchOrder(33, 8, 0).take(33))
    assert all(sorted(one_pass) == list(range(33)) for one_pass in batches[:, 0].reshape(8, 33))


def test_augmentation_is_a_shift_and_a_flip():
    image = torch.randn(1, 2, 32, 32)
    shown, _ = Examples(image, torch.zeros(1)).batch(
        torch.zeros(AUGMENTATIONS).long(), torch.arange(AUGMENTATIONS)
    )
    crops = (
        torch.nn.functional.pad(image, (4, 4, 4, 4), "reflect")[0].unfold(1, 32, 1).unfold(2, 32, 1)
    )
    crops = crops.permute(1, 2, 0, 3, 4)
    assert torch.equal(shown, torch.cat([crops, crops.flip(-1)], dim=1).flatten(0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0, "max_steps": -1}, "batch_size is 0.*max_steps is -1"),
        ({"architecture": "resnet19"}, "Unknown architecture"),
        ({"architecture": "no_such_module:build"}, "Cannot import"),
        ({"architecture": "resnet18", "batch_size": 1}, "batch size of 2"),
        ({"device": "cuda:99"}, "There is no cuda:99"),
        ({"batchsize": 8}, "Unknown option batchsize"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        make(**options)


def test_environments_share_one_copy_of_the_data():
    vector, single = make_vec(3, architecture="lenet5"), make()
    vector.reset()
    single.reset()
    trainee_rows = [
        *vector.unwrapped.batch.trainee_rows.values(),
        *single.unwrapped.batch.trainee_rows.values(),
    ]
    assert len({trainees.task.data.train.x.data_ptr() for trainees, _ in trainee_rows}) == 1


def test_memory_is_level_over_100_resets():
    env = gymnasium.make(PILOT, architecture="lenet5", max_steps=1, update_freq=1, val_size=20)
    sizes = []
    for seed in range(120):
        play(env, [0.0], seed)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[19] < 10 * 2**20  # a leaked trainee a reset would be 100 MB
