"""A small run with roles, on any optimizer, whose batch depends on its step alone."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lrpilot import PilotLR, param_groups
from lrpilot.control.stored import controls_of


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 16), nn.LayerNorm(16), nn.Linear(16, 1)]
    return nn.Sequential(*layers)


def batch(step):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    return x, (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3]


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def assert_close(rates, expected, rtol=1e-3):
    np.testing.assert_allclose(rates, expected, rtol=rtol)


class SelfSteering(torch.optim.Adam):
    """No twin of it can be built, and its own step ends with its scheduler's."""

    def __init__(self, groups, total_steps):
        super().__init__(groups)
        self.scheduler = PilotLR(self, total_steps)

    def step(self, closure=None, loss=None):
        super().step(closure)
        self.scheduler.step(loss)


class Stumbling(torch.optim.Adam):
    """`wrong_rates` maps a step, counted from 0, to the rate that the output layer takes in it."""

    def __init__(self, groups, lr=1e-3, wrong_rates=None):
        super().__init__(groups, lr)
        self.wrong_rates, self.taken = wrong_rates or {}, 0

    def step(self, closure=None):
        group = next(g for g in self.param_groups if g.get("role", "output") == "output")
        told = group["lr"]
        group["lr"] = self.wrong_rates.get(self.taken, told)
        super().step(closure)
        group["lr"], self.taken = told, self.taken + 1


def assert_replays(run):
    """The saved history gives the rates that were used."""
    roles = [group.get("role") for group in run.optimizer.param_groups]
    cap = run.scheduler._controller.schedule.max_lr
    replayed = controls_of(through_a_file(run.scheduler.state_dict()))
    assert_close([[c.rate_of(role, most=cap) for role in roles] for c in replayed], run.rates, 1e-9)


class Run:
    def __init__(self, make=torch.optim.Adam, steps=60, model=None, groups=param_groups, **options):
        self.model = network() if model is None else model
        self.optimizer = make(groups(self.model))
        self.scheduler = PilotLR(self.optimizer, steps, **options)
        self.taken, self.rates = 0, []

    def loss(self):
        x, y = batch(self.taken)
        return F.mse_loss(self.model(x), y)

    def optimize(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss

    def report(self, loss):
        self.scheduler.step(loss)

    def run(self, steps):
        for _ in range(steps):
            self.rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
            self.report(self.optimize())
            self.taken += 1
        return self

    def resume(self, other, order=("model", "optimizer", "scheduler")):
        for name in order:
            getattr(self, name).load_state_dict(through_a_file(getattr(other, name).state_dict()))
        self.taken, self.rates = other.taken, list(other.rates)
        return self

    def entries(self, reason="decision"):
        return [entry for entry in self.scheduler.history if entry["reason"] == reason]

    def held_out(self):
        with torch.no_grad():
            pairs = map(batch, range(10_000, 10_010))
            return sum(F.mse_loss(self.model(x), y).item() for x, y in pairs) / 10
