"""What the last release did, which every later one must do too.

`python tests/test_released.py`, with that release first on PYTHONPATH, records `released.json`.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from test_scheduler import Loop

from lrpilot.envs import ENV_IDS

FILES = Path(__file__).parent / "files"
RECORD = FILES / "released.json"
TINY = {"architecture": "mlp", "max_steps": 6, "update_freq": 3, "val_size": 100}
EPISODES = {
    **{env_id: (env_id, TINY, 3) for env_id in ENV_IDS},
    "sgd": (ENV_IDS[0], TINY | {"trainee_optimizer": "sgd", "weight_decay": 0.01}, 4),
    "lenet5": (ENV_IDS[0], TINY | {"architecture": "lenet5", "augment": True}, 5),
    "noisy": (ENV_IDS[1], TINY | {"lr_noise": True}, 6),
    "blowing up": (ENV_IDS[0], TINY | {"initial_lr": 1.0, "action_range": 1.1}, 7),
}


def trajectory(env_id, options, seed, count=None):
    if count:
        env = gymnasium.make_vec(env_id, count, **options)
    else:
        env = gymnasium.make(env_id, **options)
    rows = [{"observation": env.reset(seed=seed)[0].tolist()}]
    for i in range(4):
        action = [np.float32([0.8 - 0.3 * i]), i % 3, np.float32([1.04 - 0.02 * i])]
        action = action[ENV_IDS.index(env_id)]
        seen, reward, *_, info = env.step(np.stack([action] * count) if count else action)
        values = {"observation": seen, "reward": reward, "lr": info["lr"]}
        rows.append({key: np.asarray(value).tolist() for key, value in values.items()})
    return rows


def rates_from_checkpoint(version):
    return Loop(checkpoint=FILES / f"pilot-format-{version}.dat").run(120).rates[::7]


def flags():
    from lrpilot.commands.compare.settings import Comparison, Job
    from lrpilot.commands.export import Export
    from lrpilot.envs.options import EnvOptions, TaskOptions
    from lrpilot.flags import FlagParser
    from lrpilot.run.settings import GROUPS
    from test import Evaluation

    commands = {
        "train": GROUPS,
        "test": (Evaluation, EnvOptions),
        "compare": (TaskOptions, Job, Comparison),
        "export": (Export, TaskOptions, Job),
    }
    return {
        name: sorted(FlagParser("", *groups)._option_string_actions)
        for name, groups in commands.items()
    }


@pytest.fixture(scope="module")
def released():
    return json.loads(RECORD.read_text())


def assert_same_episode(now, then, loose=False):
    for ours, theirs in zip(now, then, strict=True):
        np.testing.assert_allclose(ours.get("lr", 0), theirs.get("lr", 0), rtol=1e-6)
        for key in set() if loose else theirs:
            np.testing.assert_allclose(ours[key], theirs[key], rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("name", EPISODES)
def test_episodes(released, name):
    # A run that blows up differs between processors, but no back-off may touch its rates.
    now = trajectory(*EPISODES[name])
    assert_same_episode(now, released["episodes"][name], loose=name == "blowing up")


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_stacked_episodes(released, env_id):
    assert_same_episode(trajectory(env_id, TINY, 0, count=2), released["stacked"][env_id])


@pytest.mark.parametrize("version", [1, 2])
def test_the_rates_of_a_checkpoint(released, version):
    expected = released["rates"][str(version)]
    np.testing.assert_allclose(rates_from_checkpoint(version), expected, rtol=1e-3)


def test_flags(released):
    now = flags()
    for command, earlier in released["flags"].items():
        assert set(earlier) - {"--built-with"} <= set(now[command])


if __name__ == "__main__":
    torch.set_num_threads(1)
    record = {
        "episodes": {name: trajectory(*case) for name, case in EPISODES.items()},
        "stacked": {env_id: trajectory(env_id, TINY, 0, count=2) for env_id in ENV_IDS},
        "rates": {version: rates_from_checkpoint(version) for version in (1, 2)},
        "flags": flags(),
    }
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.8g}"))
    RECORD.write_text(json.dumps(rounded) + "\n")
