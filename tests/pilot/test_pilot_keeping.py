"""The weights that a run of Pilot ends on, and goes back to."""

import pytest
import torch
from pilot_runs import Run, assert_same, weights_of, with_batch_norm
from scheduler_runs import batch


def averages(run):
    return {name: run.optimizer.state[w]["average"] for name, w in run.model.named_parameters()}


def assert_statistics_fit(model):
    hidden = model[0](torch.cat([batch(i)[0] for i in range(30)])).detach()
    assert ((model[1].running_mean - hidden.mean(0)) / hidden.std(0)).abs().mean() < 0.1
    assert (model[1].running_var / hidden.var(0)).log().abs().mean() < 0.2


@pytest.mark.parametrize("early", [False, True])
def test_it_ends_on_the_average_with_fitting_statistics(early):
    run = Run(with_batch_norm(), 150).run(100 if early else 149)
    assert not torch.equal(run.model[0].weight, averages(run)["0.weight"])
    run.optimizer.finish() if early else run.run(1)
    assert_same(dict(run.model.named_parameters()), averages(run))
    assert_statistics_fit(run.model)
    assert run.optimizer.finished != early
    assert run.held_out() < 0.4


def test_the_average_is_that_of_the_weights_that_it_went_through():
    run = Run()
    mean = weights_of(run.model)
    for _ in range(8):
        now = weights_of(run.run(1).model)
        mean = {name: 0.9 * mean[name] + 0.1 * now[name] for name in mean}
    run.optimizer.finish()
    assert_same(run.model, mean, 1e-6)


@pytest.mark.parametrize(("losses", "best"), [([3, 1, 2, 4], 1), ([4, 3, 2, 1], 3)])
def test_it_ends_on_the_weights_that_validated_best(losses, best):
    run, seen = Run(with_batch_norm()), []
    for loss in losses:
        seen.append(weights_of(run.run(6).model))
        run.optimizer.observe_validation(float(loss))
    kept = weights_of(run.model)
    del kept["1.num_batches_tracked"]
    assert_same(kept, {name: seen[best][name] for name in kept})


def test_an_early_stop_ends_on_the_best_weights_however_often_it_is_told():
    run = Run(steps=100).run(4)
    run.optimizer.observe_validation(1.0)
    best = weights_of(run.model)
    run.run(4).optimizer.observe_validation(torch.tensor(2.0))
    for _ in range(2):
        run.optimizer.finish()
        assert_same(run.model, best)


class Poisoned(Run):
    def batch(self):
        x, y = super().batch()
        return x * (torch.nan if self.taken in (0, 30, 59) else 1), y


def test_a_batch_with_a_nan_leaves_no_trace():
    run = Poisoned(with_batch_norm(), 60).run()
    assert "back-off" not in run.reasons()
    assert run.held_out() < 1.5 * Run(with_batch_norm(), 60).run().held_out()


def test_after_a_blow_up_it_goes_back_and_on_at_a_lower_rate():
    run = Run(steps=100).run(50)
    sound, level = {k: v.clone() for k, v in averages(run).items()}, run.optimizer.history[-1]
    before = run.held_out()
    run.model[4].weight.data.mul_(1e3)
    run.run(2)
    (row,) = (row for row in run.optimizer.history if row["reason"] == "back-off")
    assert row["lr"] < level["lr"] / 2
    assert_same(run.model, sound)
    assert run.run().held_out() < before
