"""A saved run of format 3 must resume in every later version.

`python tests/test_scheduler_format.py`, with the root on PYTHONPATH, recorded it.
"""

import tempfile
from pathlib import Path

import torch
from scheduler_runs import Run, assert_close
from support import lively_checkpoint

SAMPLE = Path(__file__).parent / "files" / "scheduler-format-3.pt"
PARTS, SAVED_AT, END = ("model", "optimizer", "scheduler"), 50, 70


def test_a_state_of_format_3_resumes():
    """Its controller has all controls, and it was saved in the decay of a run with no length."""
    saved, run = torch.load(SAMPLE, weights_only=True), Run(steps=None)
    assert saved["scheduler"]["format"] == 3
    for name in PARTS:
        getattr(run, name).load_state_dict(saved[name])
    run.taken = SAVED_AT
    assert_close(run.run(END - SAVED_AT).rates, saved["rates"], rtol=1e-2)
    assert_close(run.optimizer.param_groups[0]["betas"], saved["betas"], rtol=1e-2)
    assert run.scheduler.finished


def record():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        options = {"controls": "all", "max_steps": 12, "hidden_size": 16}
        path = lively_checkpoint(Path(folder, "all.dat"), "LRPilot-v0", **options)
        run = Run(steps=None, checkpoint=path, max_lr=0.03).run(40)
    run.scheduler.decay(END - 40)
    run.scheduler.observe_validation(1.0)
    run.run(SAVED_AT - 40).scheduler.observe_validation(1.1)
    torch.save({name: getattr(run, name).state_dict() for name in PARTS}, SAMPLE)
    rates = run.run(END - SAVED_AT).rates[SAVED_AT:]
    outcome = {"rates": rates, "betas": run.optimizer.param_groups[0]["betas"]}
    torch.save(torch.load(SAMPLE, weights_only=True) | outcome, SAMPLE)


if __name__ == "__main__":
    record()
