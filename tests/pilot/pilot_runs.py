"""A small run of Pilot, whose batch depends on its step alone."""

import copy
import functools

import torch
import torch.nn.functional as F
from scheduler_runs import batch, network, through_a_file
from torch import nn

from lrpilot import Pilot

STEPS = 24


def pretrained():
    """Training leaves a strong direction in a matrix."""
    model = network()
    with torch.no_grad():
        model[2].weight += 0.3 * torch.outer(torch.linspace(-1, 1, 16), torch.linspace(-1, 2, 15))
    return model


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def in_type(dtype):
    model = network().to(dtype)
    model.register_forward_pre_hook(lambda model, inputs: inputs[0].to(dtype))
    return model


def with_a_teacher():
    """It is frozen, and `forward` leaves it out."""
    model = nn.ModuleDict({"student": with_batch_norm(), "teacher": pretrained()})
    model.teacher.requires_grad_(False)
    model.forward = model.student.forward
    return model


@functools.cache
def _fitted():
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    for x, y in map(batch, range(1000, 1150)):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    model[2].weight.data += 0.5  # a strong direction, which the norm takes out again
    return model


def fitted():
    """Its loss starts low, so that the band on the drop sets the rate."""
    return copy.deepcopy(_fitted())


def weights_of(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_same(one, other, tolerance=0.0):
    one, other = (weights_of(x) if isinstance(x, nn.Module) else x for x in (one, other))
    torch.testing.assert_close([*one.values()], [*other.values()], rtol=tolerance, atol=tolerance)


class Run:
    def __init__(self, model=None, steps=STEPS, **options):
        self.model = network() if model is None else model
        self.optimizer, self.taken = Pilot(self.model, steps, **options), 0

    def batch(self):
        return batch(self.taken)

    def loss(self):
        x, y = self.batch()
        return F.mse_loss(self.model(x).float(), y)

    def backward(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        return loss

    def step(self):
        self.optimizer.step(loss=self.backward())

    def run(self, steps=None):
        for _ in range(steps or self.optimizer.total_steps - self.taken):
            self.step()
            self.taken += 1
        return self

    def resume(self, other, order=("model", "optimizer")):
        for name in order:
            getattr(self, name).load_state_dict(through_a_file(getattr(other, name).state_dict()))
        self.taken = other.taken
        return self

    def reasons(self):
        return [row["reason"] for row in self.optimizer.history]

    def guards(self):
        return {name for row in self.optimizer.history for name in row["guards"].split(", ")} - {""}

    @torch.no_grad()
    def held_out(self):
        x, y = map(torch.cat, zip(*map(batch, range(10_000, 10_010)), strict=True))
        loss = F.mse_loss(self.model.eval()(x).float(), y).item()
        self.model.train()
        return loss
