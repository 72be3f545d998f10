"""Reported recipes on generated data. No controller is trained or selected on them."""

import functools

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.recipes.parts import ADAM, ADAMW, classifier, dealt, recipe
from lrpilot import Task


def _seeded(make):
    @functools.wraps(make)
    def made(device):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return make(device)

    return made


def _popular(kinds, count):
    return torch.multinomial(1 / torch.arange(5.0, kinds + 5), count, replacement=True)


class _Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(1500, 17), nn.Embedding(1000, 17)
        self.mean = nn.Parameter(torch.tensor([3.0]))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, x):
        user, item = self.users(x[:, 0]), self.items(x[:, 1])
        return self.mean + user[:, :1] + item[:, :1] + (user * item)[:, 1:].sum(1, keepdim=True)


@_seeded
def recommender(device):
    x = torch.stack([_popular(1500, 90_000), _popular(1000, 90_000)], 1).unique(dim=0)
    user, item = 0.5 * torch.randn(1500, 7)[x[:, 0]], 0.5 * torch.randn(1000, 7)[x[:, 1]]
    taste = user[:, 0] + item[:, 0] + (user * item)[:, 1:].sum(1)
    stars = (3.5 + taste + 0.5 * torch.randn(len(x))).round().clamp(1, 5)[:, None]
    name, parts = "matrix factorisation of ratings", dealt((x, stars), 4000, 4000)
    return recipe(name, _Factors, parts, ADAM, 256, 1200)


@_seeded
def clicks(device):
    x = torch.stack([400 * field + _popular(400, 60_000) for field in range(8)], 1)
    traits = torch.randn(3200, 3)[x]
    odds = 0.5 * traits[..., 0].sum(1) + 0.5 * (traits[:, :4, 1:] * traits[:, 4:, 1:]).sum((1, 2))
    y = (odds - 1).sigmoid().bernoulli().long()

    def build():
        table = nn.Embedding.from_pretrained(0.05 * torch.randn(3200, 12), freeze=False)
        return nn.Sequential(table, nn.Flatten(), torchvision.ops.MLP(96, [96, 48, 2]))

    name, parts = "click prediction, Adagrad, batch 512", dealt((x, y), 5000, 5000)
    return classifier(name, build, parts, torch.optim.Adagrad, 512, 300)


class _GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(100, 32), nn.Linear(32, 6)

    def forward(self, x, edges):
        hidden = F.dropout((edges @ self.first(x)).relu(), 0.5, self.training)
        return edges @ self.second(hidden)


@_seeded
def graph(device):
    y = torch.randint(6, (1500,))
    links = torch.where(y[:, None] == y, 0.006, 0.0005).bernoulli()
    links = (links + links.T + torch.eye(len(y))).clamp(max=1)
    edges = (links / links.sum(0).outer(links.sum(0)).sqrt()).to_sparse()
    x = (0.05 * torch.rand(6, 100)[y] ** 2 + 0.03).bernoulli()
    train, val, test = ([(rows,)] for rows in torch.arange(len(y)).split([200, 500, 800]))

    def loss(model, batch):
        return F.cross_entropy(model(x, edges)[batch[0]], y[batch[0]])

    optimizer = functools.partial(ADAM, weight_decay=5e-4)
    name = "graph convolutions, full batch"
    return Task(_GraphNetwork, train, val, loss, optimizer, 200, test=test, name=name)


class _Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 32, batch_first=True), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.gru(x[..., None])[0][:, -1])


@_seeded
def forecasting(device):
    """Mackey and Glass's delay equation (1977), measured with noise."""
    values = [1.2] * 18
    while len(values) < 36_000:
        values.append(0.9 * values[-1] + 0.2 * values[-18] / (1 + values[-18] ** 10))
    series = torch.tensor(values[::3])
    series = (series - series.mean()) / series.std() + 0.1 * torch.randn(len(series))
    parts = [part.unfold(0, 20, 1).split([16, 4], 1) for part in series.split([9000, 1500, 1500])]
    return recipe("GRU forecaster, RMSprop", _Forecaster, parts, torch.optim.RMSprop, 32, 500)


@_seeded
def long_run(device):
    """Friedman's first benchmark function (1991), with its targets left unscaled."""
    x = torch.rand(108_000, 10)
    a, b, c, d, e = x.T[:5]
    y = 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    parts = dealt((x, (y + 0.5 * torch.randn(len(y)))[:, None]), 4000, 4000)
    build = functools.partial(torchvision.ops.MLP, 10, [64, 64, 1], activation_layer=nn.SiLU)
    return recipe("regression MLP, long run", build, parts, ADAMW, 32, 20_000)
