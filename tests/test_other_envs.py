"""Users' own Gymnasium environments: keywords, limits, stacked frames, pixels and videos."""

import gymnasium
import imageio.v3
import numpy as np
import pytest
from gymnasium import spaces
from support import settings

from environment import create_env, create_vector_env
from lrpilot import checkpoint
from lrpilot.errors import UserError
from lrpilot.run.inheritance import inherited
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.state import snapshot
from main import build_model, build_optimizers
from test import evaluate, record
from train import train


class Spot(gymnasium.Env):
    """A bright spot in one quarter of an image. Naming its row and its column pays a half each."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = spaces.MultiDiscrete([2, 3], start=[1, 1])

    def __init__(self, side=8, turns=1, colour="white", render_mode=None):
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.side, self.turns, self.colour, self.render_mode = side, turns, colour, render_mode

    def render(self):
        image, half = np.zeros(self.observation_space.shape, np.uint8), self.side // 2
        image[self.place[0] * half :, self.place[1] * half :][:half, :half] = 255 - self.time
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.integers(2, size=2), 0
        return self.render(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.render(), (action - 1 == self.place).mean(), self.time == self.turns, False, {}


gymnasium.register("Spot-v0", Spot)


def test_it_learns_from_pixels_with_several_choices_and_the_checkpoint_acts_alike(tmp_path):
    given = {"num_envs": 16, "num_steps": 4, "max_episodes": 2000, "lr": 3e-3, "hidden_size": 16}
    args = settings(env="Spot-v0", model="CONV", stack_frames=2, **given)
    model, reporter, env = (
        build_model(args),
        Reporter(SharedProgress(args)),
        create_vector_env(args.env, args, 20),
    )
    assert model.actor.spec.image == [6, 8, 8]
    assert evaluate(model.actor, env, range(100))["reward_mean"] < 0.7
    train(0, args, model, build_optimizers(args, model)[0], reporter)
    checkpoint.save(snapshot(args, model, [], reporter.progress), tmp_path / "c.dat")
    state = checkpoint.load(tmp_path / "c.dat")
    assert inherited(state, {})["stack_frames"] == 2
    checkpoint.check_fits((actor := checkpoint.actor_of(state)).spec, env, "c.dat")
    assert evaluate(actor, env, range(100))["reward_mean"] > 0.95


def test_keywords_a_limit_and_stacked_vectors():
    keywords = ("turns=50", "colour=dark red", "side=2")
    env = create_env(
        "Spot-v0",
        settings(env="Spot-v0", env_kwargs=keywords, max_episode_length=3, stack_frames=2),
    )
    env.reset(seed=0)
    steps = [env.step(np.array([0, 0])) for _ in range(3)]
    assert (env.unwrapped.colour, [step[3] for step in steps]) == ("dark red", [False, False, True])
    assert steps[-1][0].reshape(2, 12).max(axis=1).tolist() == [253, 252]


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_a_video_has_a_frame_for_each_observation(tmp_path, name):
    args = settings(env="Spot-v0", env_kwargs=("turns=4", "side=16"))
    record(build_model(args).actor, args, 0, tmp_path / name)
    assert imageio.v3.imread(tmp_path / name, index=None).shape == (5, 16, 16, 3)


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_a_video_replaces_only_an_earlier_one(tmp_path, name):
    args, path = settings(env="Spot-v0", env_kwargs=("turns=4", "side=16")), tmp_path / name
    actor = build_model(args).actor
    for seed in (0, 1):
        record(actor, args, seed, path)
    path.write_text("mine")
    with pytest.raises(UserError, match="another --video"):
        record(actor, args, 0, path)
    assert path.read_text() == "mine"


def test_mistakes():
    for keywords, message in (
        (("sides=3",), "sides.*Check --env-kwargs"),
        (("side=64",), "--model CONV"),
    ):
        with pytest.raises(UserError, match=message):
            create_env("Spot-v0", settings(env="Spot-v0", env_kwargs=keywords))
    assert "KEY=VALUE" in resolve({"env": "Spot-v0", "env_kwargs": ("side",)})[1][0]
    assert "for other environments" in resolve({"stack_frames": 2})[1][0]
