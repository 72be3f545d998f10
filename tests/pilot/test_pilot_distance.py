"""The distance from the start: exact for pretrained weights, and from the sample for fresh ones."""

import numpy as np
import pytest
import torch
from pilot_runs import Run
from torch import nn

from lrpilot.control.controller import Controller
from lrpilot.control.rules import ALL_FEATURES
from lrpilot.watch.probe import distances_from_start


def wide(pretrained=True, dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1)]
    layers[2].weight.data += 0.02 * pretrained  # a strong direction, as training leaves
    model = nn.Sequential(*layers).to(dtype)
    model.register_forward_pre_hook(lambda model, inputs: inputs[0].to(dtype))
    return model


def matrices(run):
    """With the part of the steps that bfloat16 has yet to show."""
    weights, state = [layer.weight for layer in run.model[::2]], run.optimizer.state
    return [w.detach().double() + state.get(w, {}).get("remainder", 0) for w in weights]


def true_distances(run, start):
    pairs = ((now - then, now) for now, then in zip(matrices(run), start, strict=True))
    return np.array([[x.square().mean().sqrt() for x in pair] for pair in pairs])


def feature_of(distances):
    moves, sizes = distances.T
    return np.log(moves / (sizes + 0.03 * sizes.mean()) + 1e-4).mean()


@pytest.fixture
def observed(monkeypatch):
    seen, choose = [], Controller.choose

    def choosing(controller, observation):
        seen.append(observation[ALL_FEATURES.index("distance_from_start")])
        return choose(controller, observation)

    monkeypatch.setattr(Controller, "choose", choosing)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_lr", [2e-5, None], ids=["within the start's rounding", "far"])
def test_pretrained_matrices_are_measured_whole(dtype, max_lr):
    start = matrices(run := Run(wide(dtype=dtype), max_lr=max_lr))
    run.run()
    found, wanted = distances_from_start(run.optimizer), true_distances(run, start)
    assert feature_of(found) == pytest.approx(feature_of(wanted), abs=0.1 if max_lr else 0.01)


def test_the_controller_sees_a_move_that_the_sample_misses(observed):
    start = matrices(run := Run(wide()))
    probe, weight = run.run(5).optimizer._sampled.probe, run.model[2].weight
    (sampled,) = (i for x, i in zip(probe.tensors, probe.index, strict=True) if x is weight)
    weight.data.view(-1)[min(set(range(weight.numel())) - set(sampled.tolist()))] += 20
    run.run(1)
    assert observed[-1] == pytest.approx(feature_of(true_distances(run, start)), abs=0.01)
    with_the_move = observed[-1]
    Run(wide()).run(6)
    assert with_the_move > observed[-1] + 0.3


def test_fresh_weights_have_no_copy_and_their_sample_is_within_a_tenth(observed):
    start = matrices(run := Run(wide(pretrained=False)))
    wanted = feature_of(true_distances(run.run(20), start))  # the sample is of before the step
    assert distances_from_start(run.run(1).optimizer) is None
    assert observed[-1] == pytest.approx(wanted, abs=0.1)


def test_a_resumed_run_measures_the_same():
    run = Run(wide(), max_lr=2e-5).run(5)
    resumed = Run(wide(pretrained=False), max_lr=2e-5).resume(run)
    found = [distances_from_start(each.run(1).optimizer) for each in (run, resumed)]
    np.testing.assert_array_equal(*found)
