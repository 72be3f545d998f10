"""The scheduler's examples, against the real libraries."""

import runpy

import pytest
import torch
from accelerate import Accelerator
from scheduler_runs import batch, network
from support import ROOT

from lrpilot import PilotLR
from lrpilot.integrations.common import PilotAsScheduler

pytestmark = pytest.mark.filterwarnings("error:.*pilot")


def example(name):
    torch.manual_seed(0)
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def assert_flew(scheduler, steps):
    decisions = [entry for entry in scheduler.history if entry["reason"] == "decision"]
    assert (scheduler.last_epoch, len(decisions)) == (steps, 30)
    assert decisions[-1]["loss"] < 0.7 * decisions[1]["loss"]


def test_plain_loop():
    assert_flew(PilotAsScheduler(example("plain_loop")(200)), 200)


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 141), (2, 71)])
def test_lightning(accumulate, steps):
    options = {"accumulate_grad_batches": accumulate, "enable_progress_bar": False}
    assert_flew(example("with_lightning")(1, limit_val_batches=1, **options), steps)


def test_hugging_face_trainer_and_its_resume(tmp_path):
    main = example("with_transformers")
    unbroken = main(60, str(tmp_path))
    assert_flew(unbroken, 60)
    assert unbroken.history[1]["loss"] == pytest.approx(5.5, abs=0.2)  # log(256), not half of it
    resumed = main(60, str(tmp_path), resume=str(tmp_path / "checkpoint-30"))
    assert [entry["lr"] for entry in resumed.history] == pytest.approx(
        [entry["lr"] for entry in unbroken.history]
    )


def test_accelerate():
    assert_flew(example("with_accelerate")(1), 141)


def test_accelerate_steps_a_run_of_unknown_length():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(net := network(), torch.optim.AdamW(net.parameters()))
    scheduler = accelerator.prepare(pilot := PilotLR(optimizer, None))
    for x, y in map(batch, range(12)):
        with accelerator.accumulate(model):
            accelerator.backward(loss := (model(x) - y).square().mean())
            pilot.observe(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert (pilot.last_epoch, pilot.total_steps) == (6, None)


def test_peft():
    scheduler = example("with_peft")(40)
    assert_flew(scheduler, 40)
    assert "output" in {group["role"] for group in scheduler.optimizer.param_groups}
