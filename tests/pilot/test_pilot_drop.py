"""The predicted drop bounds each step, whatever the loop does to the loss and to the gradient."""

import pytest
import torch
import torch.nn.functional as F
from pilot_runs import Run, assert_same, fitted
from torch import nn

STEPS = 40


class Measured(Run):
    """It notes each step's drop over its limit. Some gradients are spikes."""

    def step(self):
        loss, weights = self.backward(), list(self.model.parameters())
        for weight in weights if self.taken % 10 == 9 else ():
            weight.grad *= 100
        before = [(weight.detach().clone(), weight.grad.clone()) for weight in weights]
        limit = self.optimizer._controller.limits().drop
        self.optimizer.step(loss=loss)
        pairs = zip(weights, before, strict=True)
        drop = sum(((old - new.detach()) * gradient).sum() for new, (old, gradient) in pairs)
        self.shares = [*getattr(self, "shares", []), drop.item() / limit]


@pytest.mark.parametrize("scale", [1, 100])
def test_no_step_exceeds_its_limit(scale):
    run = Measured(fitted(), STEPS, lr_scale={"*": scale}).run()
    assert max(run.shares) == pytest.approx(1, abs=1e-3)


@pytest.fixture(scope="module")
def plain():
    run = Run(fitted(), STEPS).run()
    assert "long step" in run.guards()
    return run


class Tiny(Run):
    def loss(self):
        return 1e-6 * super().loss()


class Huge(Run):
    def loss(self):
        return 1e6 * super().loss()


class Clipped(Run):
    def backward(self):
        loss = super().backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in self.model.parameters()])
        nn.utils.clip_grad_norm_(self.model.parameters(), norm / 100)
        return loss


class Accumulating(Run):
    divides_in_place = False

    def step(self):
        self.optimizer.zero_grad()
        for x, y in zip(*(part.chunk(4) for part in self.batch()), strict=True):
            (share := (loss := F.mse_loss(self.model(x), y)) / 4).backward()
            self.optimizer.observe(share if self.divides_in_place else loss)
        self.optimizer.step()


class Dividing(Accumulating):
    divides_in_place = True


class ScaledAndClipped(Run):
    scaler = None

    def step(self):
        self.scaler = self.scaler or torch.amp.GradScaler("cpu", growth_interval=4)
        for overflow in [torch.inf] * (self.taken % 9 == 0) + [1]:
            self.optimizer.zero_grad()
            self.scaler.scale(overflow * (loss := self.loss())).backward()
            self.scaler.unscale_(self.optimizer)
            norm = nn.utils.get_total_norm([weight.grad for weight in self.model.parameters()])
            nn.utils.clip_grad_norm_(self.model.parameters(), norm / 100)
            self.scaler.step(self.optimizer, loss=loss)
            self.scaler.update()


@pytest.mark.parametrize("kind", [Tiny, Huge, Clipped, Accumulating, Dividing, ScaledAndClipped])
def test_a_fine_tuning_is_the_same_in_every_loop(kind, plain):
    run = kind(fitted(), STEPS).run()
    levels = ([row["level"] for row in each.optimizer.history] for each in (run, plain))
    assert next(levels) == pytest.approx(next(levels), rel=1e-2)
    assert_same(run.model, plain.model, 1e-3)


@pytest.fixture(scope="module")
def usual_loss():
    return Run(steps=150).run().held_out()


@pytest.mark.parametrize("constant", [100, 0.7], ids=["negative", "crossing zero"])
def test_a_loss_need_not_be_positive(constant, usual_loss):
    run = Run(steps=150)
    run.loss = lambda: Run.loss(run) - constant
    assert run.run().held_out() < usual_loss + 0.05 * Run().held_out()
    assert "back-off" not in run.reasons()


@pytest.mark.filterwarnings("ignore:lrpilot has not been given the loss")
def test_a_loss_that_is_exactly_zero_still_trains():
    """Less well: from 0.95 it reaches 0.26, and with the loss's own value 0.02."""
    run = Run(steps=150)
    run.loss = lambda: (loss := Run.loss(run)) - loss.detach()
    assert run.run().held_out() < Run().held_out() / 3
    assert "back-off" not in run.reasons()
