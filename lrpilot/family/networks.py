"""The family's networks. All of them can be stacked, and all end in a linear layer."""

import math

import torch
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class _BulkyLinear(nn.Linear):
    bulk: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight - self.bulk, self.bias)


class _BulkyConv(nn.Conv2d):
    bulk: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight - self.bulk, self.bias)


def add_bulk(layer: nn.Linear | nn.Conv2d, factor: float) -> None:
    """Enlarge the weights with noise that the layer subtracts again.

    In very wide and in pretrained networks most of a weight's norm has little to do with the task,
    so a step that is tiny beside the weights still changes the outputs. This gives a small network
    the same trait.
    """
    layer.register_buffer("bulk", factor * layer.weight.std() * torch.randn_like(layer.weight))
    layer.weight.add_(layer.bulk)  # type: ignore[arg-type]
    layer.__class__ = _BulkyLinear if isinstance(layer, nn.Linear) else _BulkyConv


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def mlp(
    inputs: int, outputs: int, width: int, depth: int, norm: str, activation: str, residual: bool
) -> nn.Sequential:
    def layer(size: int) -> list[nn.Module]:
        norms = {"batch": [nn.BatchNorm1d(width)], "layer": [nn.LayerNorm(width)], "none": []}
        return [nn.Linear(size, width), *norms[norm], ACTIVATIONS[activation]()]  # type: ignore[misc]

    layers = [nn.Flatten(), *layer(inputs)]
    for _ in range(depth - 1):
        layers += [Residual(*layer(width))] if residual else layer(width)
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def convnet(outputs: int, width: int, stages: int, norm: bool, residual: bool) -> nn.Sequential:
    """For 8x8 images. Every stage halves the side and doubles the width."""

    def layer(inputs: int, channels: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, channels, 3, stride, padding=1, bias=not norm)
        return [conv, nn.BatchNorm2d(channels), nn.ReLU()] if norm else [conv, nn.ReLU()]

    layers, channels = [], 1
    for stage in range(stages):
        layers += layer(channels, width << stage, stride=2)
        channels = width << stage
        if residual:
            layers.append(Residual(*layer(channels, channels, stride=1)))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * (8 >> stages) ** 2, outputs))


class Tokens(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, std: float) -> None:
        super().__init__()
        self.tokens = nn.Parameter(std * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(std * torch.randn(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.embedding(x, self.tokens) + self.positions


class CausalAttention(nn.Module):
    """Written out, because the fused attention kernels do not stack."""

    mask: Tensor

    def __init__(self, length: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.full((length, length), -1e9).triu(1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT / math.sqrt(q.shape[-1]) + self.mask).softmax(-1)
        return self.merge((attention @ v).transpose(1, 2).flatten(2))


def transformer(
    vocabulary: int, length: int, width: int, depth: int, norm_first: bool, embedding_std: float
) -> nn.Sequential:
    layers: list[nn.Module] = [Tokens(vocabulary, length, width, embedding_std)]
    for _ in range(depth):
        feed = [nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)]
        for block in ([CausalAttention(length, width, heads=2)], feed):
            norm = nn.LayerNorm(width)
            layers += [Residual(norm, *block)] if norm_first else [Residual(*block), norm]
    if norm_first:
        layers.append(nn.LayerNorm(width))
    return nn.Sequential(*layers, nn.Linear(width, vocabulary))
