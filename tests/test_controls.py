"""A level, factors by role and a momentum: on every trainee, and as something to learn."""

import numpy as np
import pytest
import torch
from own_tasks import changed
from scheduler_runs import Stumbling
from support import make, make_vec, settings

from lrpilot import checkpoint, param_groups
from lrpilot.commands.compare.settings import Job
from lrpilot.control.controls import ROLES
from lrpilot.control.schedule import Controls
from lrpilot.envs import PILOT
from lrpilot.envs.batch import EpisodeBatch
from lrpilot.envs.playing import play
from lrpilot.run.settings import env_keywords
from lrpilot.run.state import restore
from lrpilot.trainees import graph
from lrpilot.trainees.plain import PlainTrainee
from lrpilot.trainees.single import Trainee
from lrpilot.trainees.stack import Stack
from main import build_model

PLAN = [Controls(1e-3 * (1 + i), (0.2, 1, 2, 1, 3 - i / 2, 1, 0.5), 0.8 - i / 8) for i in range(5)]


class FrozenLikeAGraph:
    """As a CUDA graph would, it runs the first step's code, with the first step's plain numbers."""

    def __init__(self, device=None, lane=0):
        self.step = None

    def anew(self):
        return FrozenLikeAGraph()

    def run(self, step, batch, values):
        groups = getattr(step.__self__.optimizer, "param_groups", [])
        if self.step is None:
            self.step, self.captured = step, [dict(group) for group in groups]
        now = [dict(group) for group in groups]
        for group, then in zip(groups, self.captured, strict=True):
            group.update(then)
        loss = self.step(batch, values)
        for group, later in zip(groups, now, strict=True):
            group.update(later)
        return loss


class Graphed(Trainee):
    graph = property(
        lambda self: self.frozen, lambda self, _: vars(self).update(frozen=FrozenLikeAGraph())
    )


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize(
    "path", ["single", "stock", "own", "stacked", "graph", "graph, own momentum"]
)
def test_every_trainee_follows_the_controls(path, optimizer):
    task = Job(architecture="mlp", trainee_optimizer=optimizer, weight_decay=0.1).build()
    plan = [step._replace(momentum=None) for step in PLAN] if "own momentum" in path else PLAN
    model = task.new_model(1)
    stock = task.optimizer.build(param_groups(model), 1.0)
    for step, batch in zip(plan, task.batches(1), strict=False):
        for group in stock.param_groups:
            group["lr"] = step.rate * step.factors[ROLES.index(group["role"])]
            group["momentum"], group["betas"] = step.momentum or 0.9, (step.momentum or 0.9, 0.999)
        stock.zero_grad()
        task.batch_loss(model, batch).backward()
        stock.step()

    if path == "stacked":
        trainees, plans = Stack(task, [0, 1]), [[0.1] * 7, plan]
    else:
        kind = {"own": PlainTrainee, "graph": Graphed}.get(path.split(",")[0], Trainee)
        trainees, plans = kind(task, 1, *[False] * (path == "stock")), [plan]
    trainees.train(plans)
    weights = trainees.state_dict(len(plans) - 1)
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=2e-5)


def test_lanes_are_all_launched_before_any_is_waited_for(monkeypatch):
    log = []

    class Stream:
        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

        def __enter__(self):
            log.append(f"on {self.name}")

        def __exit__(self, *error):
            pass

    monkeypatch.setattr(graph, "lane_stream", lambda device, lane: Stream(lane))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("main"))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    jobs = [(0, lambda: "a"), (1, lambda: "b")]
    assert graph.side_by_side(torch.device("cuda", 0), jobs) == ["a", "b"]
    launches = ["0 waits for main", "on 0", "1 waits for main", "on 1"]
    assert log == [*launches, "main waits for 0", "main waits for 1"]
    for architecture, lanes in (("lenet5", [0, 1]), ("test_envs:with_dropout", [0, 0])):
        env = make_vec(2, architecture=architecture)
        env.reset()
        assert [trainee.lane for trainee, _ in env.unwrapped.batch.trainee_rows.values()] == lanes


@pytest.mark.parametrize(
    ("options", "backs_off"), [({}, False), ({"back_off": True}, True), ({"controls": "all"}, True)]
)
def test_the_back_off_acts_within_a_window(options, backs_off):
    task = changed(optimizer=lambda groups: Stumbling(groups, wrong_rates={11: 5.0}))
    env = make(task=task, max_steps=1, initial_lr=1e-3, **options)
    env.reset(seed=0)
    env.step(np.zeros(env.action_space.shape))
    batch = env.unwrapped.batch
    history = batch.episodes[0].controller.history
    assert [entry["step"] for entry in history if entry["reason"] == "back-off"] == [14] * backs_off
    levels = [entry["level"] for entry in history]
    assert levels[-1] == pytest.approx(levels[-2] / 4 if backs_off else 1e-3)
    last_rate = batch.trainee_rows[0][0].optimizer.param_groups[0]["lr"]
    assert last_rate == pytest.approx(levels[-1] / 28)


def test_a_controller_of_the_level_keeps_its_skill_when_it_gains_all_controls():
    losses = []
    for controls in ("level", "all"):
        args = settings(architecture="mlp", steps=40, controls=controls)
        restore(checkpoint.load(checkpoint.shipped_for("level")), model := build_model(args), [])
        model.actor.refresh()
        batch = EpisodeBatch(PILOT, 1, "cpu", env_keywords(PILOT, args))
        losses.append(play(batch, 0, model.actor)["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
