"""Reported recipes that were fixed before `Pilot` was designed, and are also reported apart."""

import functools
import math
import re
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.recipes.language import CONTEXT, letters
from benchmarks.recipes.numbers import _seeded
from benchmarks.recipes.parts import ADAM, ADAMW, SGD, classifier, dealt, recipe
from benchmarks.recipes.vision import _clothes, _halved


class _MixerBlock(nn.Module):
    def __init__(self, patches, width):
        super().__init__()
        mlp = functools.partial(torchvision.ops.MLP, activation_layer=nn.GELU)
        self.first, self.across = nn.LayerNorm(width), mlp(patches, [32, patches])
        self.second, self.within = nn.LayerNorm(width), mlp(width, [2 * width, width])

    def forward(self, x):
        x = x + self.across(self.first(x).mT).mT
        return x + self.within(self.second(x))


class _Mixer(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.blocks = nn.Sequential(*(_MixerBlock(16, width) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x):
        return self.head(self.blocks(self.patches(x).flatten(2).mT).mean(1))


def mixer(device):
    parts = _halved(20000, 1000, 2000)
    return classifier("MLP-Mixer on CIFAR-10", _Mixer, parts, ADAMW, 48, 400)


class _GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(2 * width, width, False)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.second(x)).chunk(2, 2)
        return x + self.down(F.silu(gate) * value)


class _TiedDecoder(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(_GatedBlock(width), _GatedBlock(width))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 128, False)
        self.head.weight = self.tokens.weight
        for weight in (p for p in self.parameters() if p.dim() > 1):
            nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions.weight)))


def tied_decoder(device):
    optimizer = functools.partial(ADAMW, betas=(0.9, 0.95), weight_decay=0.1)
    name = "decoder with tied embeddings"
    return classifier(name, _TiedDecoder, letters(), optimizer, 8, 400, clip=1.0)


def sharpening(device):
    def loss(model, batch):
        blurred = F.avg_pool2d(batch[0], 3, 1, 1) + 0.1 * torch.randn_like(batch[0])
        return F.l1_loss(blurred + model(blurred), batch[0])

    def build():
        block = functools.partial(torchvision.ops.Conv2dNormActivation, out_channels=16)
        return nn.Sequential(block(1), block(16), block(16), nn.Conv2d(16, 1, 3, 1, 1))

    parts = [(F.avg_pool2d(x, 2),) for (x,) in _clothes()]
    return recipe("sharpening images, L1 loss, SGD", build, parts, SGD, 16, 400, loss)


class _Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(60, 4)
        self.layers = torchvision.ops.MLP(12 + 3 * 4, [128, 64, 2], nn.BatchNorm1d)

    def forward(self, x):
        return self.layers(torch.cat([x[:, :12], self.kinds(x[:, 12:].long()).flatten(1)], 1))


@_seeded
def tabular(device):
    x, kinds = torch.randn(8000, 12), torch.randint(20, (8000, 3)) + torch.tensor([0, 20, 40])
    odds = x[:, 0] * x[:, 1] + x[:, 2].abs() - (x[:, 3] > 0.5).float() + 0.5 * x[:, 4]
    y = (1.5 * odds + 0.6 * torch.randn(60)[kinds].sum(1)).sigmoid().bernoulli().long()
    name, parts = "table of 2,000 rows, 20 passes", dealt((torch.cat([x, kinds], 1), y), 2000, 4000)
    return classifier(name, _Tabular, parts, ADAMW, 64, 620)


class _Spring(nn.Module):
    """Two constants in raw units, and a network for the force that they leave out."""

    def __init__(self):
        super().__init__()
        self.stiffness, self.damping = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))
        self.rest = torchvision.ops.MLP(1, [16, 1], activation_layer=nn.Tanh)

    def force(self, place, speed):
        return self.rest(place) - self.stiffness * place - self.damping * speed

    def forward(self, start):
        return _swing(self.force, start)


def _swing(force, start):
    (place, speed), path = start.split(1, 1), []
    for _ in range(6):
        speed = speed + 0.15 * force(place, speed)
        path.append(place := place + 0.15 * speed)
    return torch.cat(path, 1)


@_seeded
def spring(device):
    start = torch.randn(24_000, 2)
    path = _swing(lambda place, speed: torch.sin(3 * place) - 6 * place - 0.7 * speed, start)
    parts = dealt((start, path + 0.05 * torch.randn_like(path)), 2000, 2000)
    return recipe("spring with unknown constants", _Spring, parts, ADAM, 64, 300)


class _SkipGram(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.centre, self.context = nn.Embedding(words, 24), nn.Embedding(words, 24)
        nn.init.uniform_(self.centre.weight, -0.5 / 24, 0.5 / 24)
        nn.init.zeros_(self.context.weight)

    def forward(self, centre, contexts):
        return (self.centre(centre)[:, None] * self.context(contexts)).sum(2)


def skip_gram(device):
    paragraphs = dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    text = re.findall("[a-z]+", " ".join(paragraphs).lower())
    index = {word: i for i, word in enumerate(dict.fromkeys(text))}
    words = torch.tensor([index[word] for word in text])

    def loss(model, batch):
        noise = words[torch.randint(len(words), (len(batch[0]), 5))]
        scores = model(batch[0], torch.cat([batch[1][:, None], noise], 1))
        return -F.logsigmoid(scores[:, 0]).mean() - F.logsigmoid(-scores[:, 1:]).sum(1).mean()

    build, parts = (
        functools.partial(_SkipGram, len(index)),
        dealt((words[:-1], words[1:]), 4000, 4000),
    )
    return recipe("skip-gram, Adagrad", build, parts, torch.optim.Adagrad, 256, 500, loss)


@_seeded
def tones(device):
    """Which of six pitches hides in a noisy recording?"""
    y, time = torch.randint(6, (14_000,)), torch.arange(128)
    pitch = 0.3 * 1.25 ** (y[:, None] + 0.2 * torch.randn(len(y), 1))
    x = torch.sin(pitch * time + 2 * math.pi * torch.rand(len(y), 1)) + 2 * torch.randn(len(y), 128)

    def build():
        layers = [nn.Conv1d(1, 16, 15, 2), nn.GELU(), nn.Conv1d(16, 32, 9, 2), nn.GELU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 6))

    parts = dealt((x[:, None], y), 2000, 2000)
    return classifier("1-D convnet on noisy tones", build, parts, ADAM, 32, 500)
