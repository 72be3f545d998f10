"""Varied runs give the rates and the weights that were recorded, so a restructuring changes none.

After a change that is meant to alter them, `python tests/test_recorded_runs.py` records them again,
with the root on PYTHONPATH.
"""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scheduler_runs import batch, network
from torch import nn, optim

from lrpilot import Pilot, PilotLR, checkpoint, param_groups

RECORD = Path(__file__).parent / "files" / "recorded-runs.json"
STEPS = 40


def pretrained():
    model = network()
    model[2].weight.data += 0.3 * torch.outer(torch.linspace(-1, 1, 16), torch.linspace(-1, 2, 15))
    return model


def with_batch_norm():
    """A bias before the norm would follow rounding errors, which differ between machines."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)
    )


def run(kind=None, build=network, total=STEPS, loop=(), **options):
    """`kind` is the optimizer under PilotLR, and `loop` names what the loop does besides."""
    model, rates = build(), []
    if kind is None:
        optimizer = steered = Pilot(model, total, **options)
    else:
        optimizer = kind(model.parameters() if "no roles" in loop else param_groups(model))
        steered = PilotLR(optimizer, total, verbose=False, **options)
    for step in range(STEPS):
        x, y = batch(step % 5 if "repeats" in loop else step)
        x = x * (math.nan if "bad batches" in loop and step in (9, 10) else 1)
        loss = nn.functional.mse_loss(model(x), y) - 3 * ("negative" in loop)
        optimizer.zero_grad()
        loss.backward()
        if "clips" in loop:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step() if kind else optimizer.step(loss=loss)
        if kind:
            steered.step(loss)
        if "prunes" in loop and step >= 15:
            model[2].weight.data[:, ::2] = 0
        if "validates" in loop and step % 5 == 4:
            steered.observe_validation(1 + abs(step - 14) / 20)
        if "decays" in loop and step == 24:
            steered.decay(15)
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return {"rates": rates[::3], "weights": weights[::9].tolist()}


RUNS = {
    "Pilot": {},
    "Pilot, repeated data": {"steps_per_epoch": 5, "loop": ["repeats", "validates"]},
    "Pilot, fine-tuning": {"build": pretrained, "steps_per_epoch": 5, "loop": ["repeats", "clips"]},
    "Pilot, overruled": {"weight_decay": 0.1, "lr_scale": {"0": 0.1, "4": 2}, "max_lr": 0.02},
    "Pilot, best": {"build": with_batch_norm, "keep_best": True, "loop": ["validates"]},
    "Pilot, bad batches": {"build": with_batch_norm, "loop": ["bad batches", "negative"]},
    "Pilot, open-ended": {"total": None, "loop": ["prunes", "decays"]},
    "Pilot, long": {"total": 5000},
    "AdamW": {"kind": optim.AdamW, "weight_decay": True, "steps_per_epoch": 5, "loop": ["repeats"]},
    "Adam, fine-tuning": {"kind": optim.Adam, "build": pretrained, "loop": ["clips", "validates"]},
    "SGD": {"kind": optim.SGD, "loop": ["no roles"]},
    "SGD with momentum": {"kind": partial(optim.SGD, momentum=0.9), "loop": ["decays"]},
    "RAdam": {"kind": optim.RAdam, "max_lr": 0.02},
    "the level alone": {"kind": optim.Adam, "checkpoint": checkpoint.shipped_for("level")},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_as_it_was_recorded(name):
    now, then = run(**RUNS[name]), json.loads(RECORD.read_text())[name]
    np.testing.assert_allclose(now["rates"], then["rates"], rtol=5e-3)
    np.testing.assert_allclose(now["weights"], then["weights"], atol=5e-3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    record = json.dumps({name: run(**settings) for name, settings in RUNS.items()})
    rounded = json.loads(record, parse_float=lambda text: float(f"{float(text):.5g}"))
    RECORD.write_text(json.dumps(rounded, separators=(",", ":")) + "\n")
