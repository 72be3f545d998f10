"""What the scheduler says of itself."""

from functools import partial

import pytest
from scheduler_runs import Run
from torch import nn, optim

from lrpilot import checkpoint


def uneven(model):
    return [{"params": model[0].parameters(), "lr": 1e-4}, {"params": model[4].parameters()}]


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, ["Adam for 60 steps", "each role", "lr=0.001 is not used", "from betas[0]=0.9"]),
        ({"make": partial(optim.SGD, momentum=0.8)}, ["SGD", "from momentum=0.8"]),
        ({"momentum": False, "steps": None}, ["until decay()", "leaves the momentum alone"]),
        ({"groups": uneven}, [": the rate,", "only set their ratios", "leaves the momentum alone"]),
        ({"checkpoint": checkpoint.shipped_for("level")}, [": the rate,", "leaves the momentum"]),
    ],
)
def test_it_says_once_what_it_takes_over(capsys, options, parts):
    Run(**options).run(3)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert [part for part in parts if part not in line] == []
    assert not printed.out
    Run(verbose=False, **options).run(3)
    assert not capsys.readouterr().err


def test_its_repr_shows_where_the_run_stands():
    run = Run(max_lr=0.5).run(20)
    text, groups = repr(run.scheduler), run.optimizer.param_groups
    assert "Adam, step 20 of 60" in text
    assert all(f"{group['role']} {group['lr']:.3g}" in text for group in groups)
    assert f"momentum: {groups[0]['betas'][0]:.3g}, steered" in text
    assert f"decision x{len(run.entries())}" in text
    assert "max_lr 0.5" in text
    assert "shipped" in text
    assert "saved run" in repr(Run().resume(run).scheduler)
    plain = repr(Run(groups=nn.Module.parameters, steps=None).scheduler)
    assert "0.9, left alone" in plain
    assert "open-ended" in plain
