"""Whatever the run, its rates stay finite and bounded, and a resume changes none of them."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_runs import Run
from torch import nn, optim

from lrpilot import param_groups
from lrpilot.control.controls import CONTROLS
from lrpilot.control.schedule import LEVEL_BOUNDS

OPTIMIZERS = [
    partial(optim.AdamW, fused=True),
    partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    optim.Adam,
    optim.Adadelta,
    optim.RAdam,
    partial(optim.RMSprop, momentum=0.5),
]
GROUPS = [
    param_groups,
    nn.Module.parameters,
    lambda model: [
        {"params": model[0].parameters(), "lr": 1e-4},
        {"params": model[4].parameters()},
    ],
]
STEPS = 30
some_step = st.integers(0, STEPS - 1)


@pytest.mark.filterwarnings("ignore:.*pilot")
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    make=st.sampled_from(OPTIMIZERS),
    groups=st.sampled_from(GROUPS),
    steers_all=st.booleans(),
    total=st.sampled_from([STEPS, 12, 400, None]),
    max_lr=st.sampled_from([None, 0.01]),
    scale=st.sampled_from([1.0, 1e-8, 1e8, -1.0]),
    off_until=st.sampled_from([0, 0, 3, 14]),
    skipped=st.sets(some_step, max_size=6),
    validations=st.dictionaries(some_step, st.floats(width=32), max_size=6),
    decay_at=st.none() | some_step,
    stops=st.sets(some_step, min_size=1, max_size=2),
)
def test_any_run(
    all_controls,
    make,
    groups,
    steers_all,
    total,
    max_lr,
    scale,
    off_until,
    skipped,
    validations,
    decay_at,
    stops,
):
    class Eventful(Run):
        def optimize(self):
            scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            self.optimizer.zero_grad()
            loss = self.loss() * scale * (self.taken >= off_until)
            scaler.scale(loss * (math.inf if self.taken in skipped else 1)).backward()
            scaler.step(self.optimizer)
            return loss

        def report(self, loss):
            super().report(loss)
            if self.taken in validations:
                self.scheduler.observe_validation(validations[self.taken])
            if self.taken == decay_at:
                self.scheduler.decay(8)

    path = all_controls if steers_all else None
    start = partial(Eventful, make, total, groups=groups, checkpoint=path, max_lr=max_lr)
    unbroken, broken = start().run(STEPS), start()
    for stop in sorted(stops):
        broken = start().resume(broken.run(stop - broken.taken))
    assert broken.run(STEPS - broken.taken).rates == unbroken.rates
    assert broken.scheduler.history == unbroken.scheduler.history
    assert np.min(unbroken.rates) > 0
    highest = (
        LEVEL_BOUNDS[1] * math.exp(CONTROLS["input"].span * steers_all) / min(1.0, abs(scale) / 100)
    )
    assert np.max(unbroken.rates) <= (max_lr or highest)
