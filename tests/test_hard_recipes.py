"""The shipped controllers on kinds of run that need an unusual rate, against Adam's best.

`python tests/test_hard_recipes.py` prints the sweeps again, with the root on PYTHONPATH.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lrpilot import Pilot, PilotLR, param_groups
from lrpilot.control.schedule import warmup_and_decay
from lrpilot.tasks.family.unusual import Sine

STEPS = 200


def regression(model, truth):
    def loss(count=64):
        x = 2 * torch.rand(count, 2) - 1
        return F.mse_loss(model(x), truth(x) + 0.1 * torch.randn(count, 1))

    return model, loss, lambda: loss(4000)


def sines():
    layers = [nn.Linear(2, 32), Sine(30), nn.Linear(32, 32), Sine(30), nn.Linear(32, 1)]
    for layer in layers[2::2]:
        nn.init.uniform_(layer.weight, -0.014, 0.014)
    return regression(nn.Sequential(*layers), lambda x: (9 * x).sin().prod(1, keepdim=True))


class WithConstant(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.ones(()))
        self.rest = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return self.slope * x[:, :1] + self.rest(x[:, 1:])


def constant():
    return regression(WithConstant(), lambda x: 5 * x[:, :1] + (3 * x[:, 1:]).sin())


def hovering():
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
    _, loss, score = regression(model, lambda x: x.prod(1, keepdim=True) + x[:, :1].abs())
    return model, lambda: (value := loss()) - value.detach() + 0.01 * torch.randn(()), score


def final_loss(recipe, way):
    """`way` is a class, or a rate for Adam."""
    torch.manual_seed(0)
    model, loss_of, score = recipe()
    optimizer = Pilot(model, STEPS) if way is Pilot else torch.optim.Adam(param_groups(model))
    scheduler = PilotLR(optimizer, STEPS, verbose=False) if way is PilotLR else None
    for step in range(STEPS):
        for group in optimizer.param_groups if isinstance(way, float) else ():
            group["lr"] = way * warmup_and_decay(step, STEPS)
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step(loss=loss) if way is Pilot else optimizer.step()
        if scheduler:
            scheduler.step(loss)
    return score().item()


# The middle of Adam's three rates, which are a factor of 3 apart, and the loss of the best.
SWEEPS = {sines: (3e-3, 0.013316), constant: (0.1, 0.017123), hovering: (0.03, 0.012008)}


@pytest.mark.parametrize("way", [Pilot, PilotLR])
@pytest.mark.parametrize("recipe", SWEEPS)
def test_one_run_is_near_the_sweep(recipe, way):
    assert final_loss(recipe, way) < 1.15 * SWEEPS[recipe][1]


if __name__ == "__main__":
    for recipe, (rate, _) in SWEEPS.items():
        print(recipe.__name__, min(final_loss(recipe, rate * by) for by in (1 / 3, 1.0, 3.0)))
