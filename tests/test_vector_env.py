"""The native vector environment against Gymnasium's own loop over single ones."""

import math

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import make, make_vec

from lrpilot.control.formulations import FORMULATIONS
from lrpilot.control.rules import DIRECT_FEATURES
from lrpilot.envs import DISCRETE
from lrpilot.tasks.tensors import OptimizerSpec
from lrpilot.trainees.row_optimizer import RowOptimizer
from lrpilot.trainees.stack import Stack


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        if "lr" in theirs:  # far smaller than the tolerance of the rest
            np.testing.assert_allclose(ours["lr"], theirs["lr"], rtol=1e-6)
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, tuple | list) or getattr(theirs, "dtype", None) == np.dtype(object):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif theirs is not None:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=2e-2, atol=2e-2)
        if ours.shape[-1:] == (len(DIRECT_FEATURES),):
            np.testing.assert_allclose(ours[..., -1], theirs[..., -1], rtol=1e-6)  # the rate


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize(("env_id", "controls"), FORMULATIONS)
def test_equals_single_environments_through_resets(env_id, controls, stack, mode):
    options = {"max_steps": 4, "augment": True, "initial_lr": 1e-3, "controls": controls}
    if env_id == "LRPilot-v0":
        options["action_range"] = 1.5
    ours = make_vec(3, env_id, stack=stack, autoreset_mode=mode, **options)
    theirs = SyncVectorEnv([lambda: make(env_id, **options)] * 3, autoreset_mode=mode)
    assert_alike(ours.reset(seed=7), theirs.reset(seed=7))
    assert isinstance(ours.unwrapped.batch.trainee_rows[0][0], Stack) == stack
    theirs.action_space.seed(0)
    for step in range(11):
        if step == 2:  # from here on, one slot is out of phase with the others
            mask = np.array([False, True, False])
            assert_alike(*(env.reset(options={"reset_mask": mask}) for env in (ours, theirs)))
        actions = theirs.action_space.sample()
        actions = 0.2 * actions if controls == "all" else actions
        assert_alike(ours.step(actions), theirs.step(actions))


@pytest.mark.parametrize("architecture", ["mlp", "lenet5"])
def test_one_that_diverges_does_not_touch_the_others(architecture):
    healthy, sick = (make_vec(3, architecture=architecture, stack=True) for _ in range(2))
    healthy.reset(seed=0)
    sick.reset(seed=0)
    sick.unwrapped.batch.trainee_rows[1][0].flat[1] = math.nan
    for step in range(6):
        expected, got = (env.step(np.full((3, 1), 0.5)) for env in (healthy, sick))
        np.testing.assert_array_equal(got[0][[0, 2]], expected[0][[0, 2]])
        assert got[4]["diverged"].tolist() == [False, step == 0, False]
        assert np.isfinite(got[0]).all()


def test_tensors_in_and_out():
    env = make_vec(2, DISCRETE, tensors=True, initial_lr=1e-3)
    assert torch.is_tensor(env.reset(seed=0)[0])
    *tensors, info = env.step(torch.tensor([0, 1]))
    assert all(map(torch.is_tensor, tensors))
    assert info["lr"] == pytest.approx([1.05e-3, 1e-3 / 1.05])


def test_a_new_task_starts_at_the_next_reset():
    env = make_vec(2)
    env.reset(seed=0)
    env.unwrapped.set_task(1, architecture="lenet5")
    env.step(np.zeros((2, 1)))
    sizes = [len(env.unwrapped.trainee_state_dict(i)) for i in range(2)]
    env.reset()
    assert sizes + [len(env.unwrapped.trainee_state_dict(i)) for i in range(2)] == [6, 6, 6, 10]


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("plain", [False, True])
def test_row_optimizer_equals_torch(name, plain):
    spec, rates = OptimizerSpec(name, weight_decay=0.1), torch.tensor([0.01, 0.1]).double()
    weights = torch.randn(2, 7)
    rows = [row.clone().requires_grad_() for row in weights]
    stock = [spec.build([row], rate) for row, rate in zip(rows, rates.tolist(), strict=True)]
    ours, momenta = RowOptimizer(spec, weights, [3, 4], [0, 0]), torch.full((2,), 0.9).double()
    for grads in torch.randn(20, 2, 7):
        if plain:  # what a GPU runs
            ours.steps += 1
            ours.plain_step(grads, rates.float()[:, None], momenta[:, None])
        else:
            parts = [part.contiguous() for part in grads.split([3, 4], dim=1)]
            ours.step(parts, rates[:, None], momenta)
        for row, grad, optimizer in zip(rows, grads, stock, strict=True):
            row.grad = grad.clone()
            optimizer.step()
    torch.testing.assert_close(weights, torch.stack(rows).detach())
