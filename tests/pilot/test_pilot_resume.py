"""A Pilot goes on exactly, however it was saved."""

import copy
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pilot_runs import (
    STEPS,
    Run,
    assert_same,
    pretrained,
    weights_of,
    with_a_teacher,
    with_batch_norm,
)
from scheduler_runs import network
from stored_runs import FILES, STOP, validated
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from lrpilot import Pilot
from lrpilot.control.guards import STEP_MEMORY
from lrpilot.errors import UserError


class Eventful(Run):
    """It is validated, with the best early on, and blows up once."""

    def step(self):
        if self.taken == 14:  # as if its last step had been this long
            leap = 100 * (weight := self.model[-1].weight).detach()
            weight.data += leap
            self.optimizer.state[weight]["average"] += leap / STEP_MEMORY
        super().step()
        if self.taken % 6 == 5:
            self.optimizer.observe_validation(float(self.taken))


@pytest.mark.parametrize(("kind", "build"), [(Run, pretrained), (Eventful, with_batch_norm)])
def test_through_a_file_at_every_step(kind, build, all_controls):
    options = {"checkpoint": all_controls, "max_lr": 0.03, "keep_best": kind is Eventful}
    whole, run = kind(build(), steps_per_epoch=6, **options), None
    for step in range(STEPS):
        order = ("model", "optimizer")[:: 1 if step % 2 else -1]
        blank = network() if build is pretrained else build()
        run = kind(blank, **options).resume(run or whole, order).run(1)
        assert_same(run.model, whole.run(1).model)
    assert run.optimizer.history == whole.optimizer.history
    assert kind is Run or "back-off" in run.reasons()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("build", "blank"), [(pretrained, network), (network, pretrained)])
def test_through_torch_distributed_checkpoint_into_other_first_weights(build, blank, tmp_path):
    def state_of(run):
        return dict(zip("mo", get_state_dict(run.model, run.optimizer), strict=True))

    first, second = Eventful(build(), keep_best=True).run(7), Eventful(blank())
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    dcp.load(state := state_of(second), checkpoint_id=tmp_path)
    parts = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
    set_state_dict(second.model, second.optimizer, **parts)
    second.taken = 7
    assert_same(second.run(6).model, first.run(6).model)
    assert_same(second.run().model, first.run().model)


@pytest.mark.parametrize("stop", [0, 7])
@pytest.mark.parametrize("twin", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_on_alike_without_the_controllers_file(twin, stop, all_controls, tmp_path):
    run = Run(with_batch_norm(), checkpoint=shutil.copy(all_controls, tmp_path / "c.dat"))
    (tmp_path / "c.dat").unlink()
    other = twin(run.run(stop) if stop else run)
    assert_same(other.run().model, run.run().model)


class Pictures(Run):
    def batch(self):
        x, y = super().batch()
        return x.view(-1, 2, 2, 2), y


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 1))


def test_channels_last_from_the_start_or_from_a_resume():
    plain = Pictures(convolutional()).run(5)
    last, resumed = (Pictures(convolutional().to(memory_format=torch.channels_last)) for _ in "ab")
    resumed.resume(plain).run(5)
    assert_same(resumed.model, plain.run(5).model, 1e-4)
    assert_same(last.run(10).model, plain.model, 1e-4)


def loaded(name, model, **options):
    stored, run = torch.load(FILES / name, weights_only=True), Run(model, **options)
    run.model.load_state_dict(stored["model"])
    run.optimizer.load_state_dict(stored["optimizer"])
    run.taken = STOP
    return run, stored


def test_a_stored_state_goes_on_as_it_did():
    run, stored = loaded("pilot-optimizer-format-4.pt", network())
    assert_same(run.run(1).model, stored["next"], 1e-5)
    assert run.run().optimizer.finished


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_stored_state_keeps_its_best_weights_beside_an_idle_teacher(format):
    run, stored = loaded(f"pilot-state-{format}.pt", with_a_teacher())
    assert [row["step"] for row in run.optimizer.history] == stored["events"]
    now = weights_of(run.run(1).model)
    # The gradient of a bias before a norm is rounding error, which differs between machines.
    del now["student.0.bias"], stored["next"]["student.0.bias"]
    assert_same(now, stored["next"], 1e-5)
    assert_same(Run(with_a_teacher()).resume(run).run(1).model, run.run(1).model)
    kept, best = weights_of(validated(run, STEPS).model), stored["best"]
    if format == 1:  # which did not keep it
        del kept["student.1.num_batches_tracked"], best["student.1.num_batches_tracked"]
    assert_same(kept, best)
    assert "kept the weights of step 3" in repr(run.optimizer)


def test_a_saved_runs_options_hold_and_it_says_so():
    run = Run(weight_decay=0.1, lr_scale={"0": 0.1}).run(5)
    same, plain = Run(weight_decay=0.1, lr_scale={"0": 0.1}).resume(run), Run().resume(run)
    with pytest.warns(UserWarning, match="saved run's weight_decay and lr_scale"):
        other = Run(weight_decay=0.2).resume(run)
    run.run()
    for resumed in (same, plain, other):
        assert_same(resumed.run().model, run.model)


def test_a_foreign_state_is_refused():
    model = network()
    with pytest.raises(UserError, match="not the state of a Pilot"):
        Pilot(model, 9).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    model[0] = nn.Linear(9, 15)
    with pytest.raises(UserError, match=r"shape \[15, 8\] where this one has \[15, 9\]"):
        Pilot(model, 9).load_state_dict(Run().run(1).optimizer.state_dict())
