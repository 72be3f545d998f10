"""The shipped controller on small everyday recipes, against the best of a sweep."""

import functools
import statistics

import pytest
import torch
import torch.nn.functional as F
from support import swept
from torch import nn

from lrpilot import PilotLR, param_groups
from lrpilot.control.schedule import warmup_and_decay

STEPS = 200
TEACHER = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))


def points(count):
    x = torch.randn(count, 20)
    return x, (x @ TEACHER / 8).sin().mul(4).softmax(1).multinomial(1)[:, 0]


def classifier(examples=4000, batch=32):
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 5))
    (x, y), (test_x, test_y) = points(examples), points(2000)

    def loss():
        rows = torch.randint(examples, (batch,))
        return F.cross_entropy(model(x[rows]), y[rows])

    return model, loss, lambda: F.cross_entropy(model.eval()(test_x), test_y)


def rare_rows():
    table, truth = (
        nn.Embedding.from_pretrained(0.05 * torch.randn(3000, 8), False),
        torch.randn(40, 8),
    )

    def loss(count=16):
        rows = torch.randint(40, (count,))
        return F.mse_loss(table(rows), 0.2 * truth[rows] + 0.2 * torch.randn(count, 8))

    return table, loss, lambda: loss(4000)


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 16), nn.Linear(32, 12)
        self.encoder, self.decoder = (nn.LSTM(16, 32, batch_first=True) for _ in range(2))

    def forward(self, heard, so_far):
        return self.head(self.decoder(self.embed(so_far), self.encoder(self.embed(heard))[1])[0])


def sequences():
    """Four letters are to be reversed, and a tenth of them are misheard."""
    model = Reverser()

    def loss(count=24):
        text = torch.randint(1, 12, (count, 4))
        heard = torch.where(torch.rand(count, 4) < 0.1, torch.randint_like(text, 1, 12), text)
        logits = model(heard.flip(1), F.pad(text[:, :-1], (1, 0)))
        return F.cross_entropy(logits.flatten(0, 1), text.flatten())

    return model, loss, lambda: loss(2000)


def margin_softmax():
    """CosFace: the features and the classes' weights are normalised, so no size matters."""
    layers = nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 16), nn.Linear(16, 30, bias=False)
    model = nn.Sequential(*layers)
    centres = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))

    def loss(count=32):
        y = torch.randint(30, (count,))
        features = model[:-1](centres[y] + torch.randn(count, 20))
        cosines = F.normalize(features) @ F.normalize(model[-1].weight).T
        return F.cross_entropy(30 * (cosines - 0.35 * F.one_hot(y, 30)), y)

    return model, loss, lambda: loss(4000)


RECIPES = {
    "sequences": (sequences, torch.optim.Adafactor, 0.1),
    "margin softmax": (margin_softmax, functools.partial(torch.optim.SGD, momentum=0.9), 0.03),
    "six passes": (functools.partial(classifier, 1000), torch.optim.AdamW, 1e-2),
    "batch 2": (functools.partial(classifier, batch=2), torch.optim.AdamW, 1e-2),
    "rare rows": (rare_rows, torch.optim.Adam, 3e-2),
    "adadelta": (classifier, torch.optim.Adadelta, 3.0),
    "adagrad": (classifier, torch.optim.Adagrad, 0.1),
    "rmsprop": (classifier, torch.optim.RMSprop, 1e-2),
}


def final_loss(recipe, kind, seed, rate=None, roles=False):
    torch.manual_seed(seed)
    model, loss_of, score = recipe()
    optimizer = kind(param_groups(model) if roles else model.parameters())
    pilot = None if rate else PilotLR(optimizer, STEPS)
    for step in range(STEPS):
        if rate:
            optimizer.param_groups[0]["lr"] = rate * warmup_and_decay(step, STEPS)
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        if pilot:
            pilot.step(loss)
    return score().item()


@pytest.mark.parametrize("name", RECIPES)
def test_one_run_is_within_a_tenth_of_the_sweep(name):
    recipe, kind, middle = RECIPES[name]

    def mean(**how):
        return statistics.fmean(final_loss(recipe, kind, seed, **how) for seed in range(2))

    best = swept(
        name, [round(middle * factor, 6) for factor in (0.3, 1, 3)], lambda rate: mean(rate=rate)
    )
    torch.manual_seed(0)
    assert recipe()[2]() > 1.25 * best  # or the untrained model would pass
    assert max(mean(), mean(roles=True)) < 1.1 * best
