"""The family's networks. All of them can be stacked, and all end in a linear layer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class _CancellingLinear(nn.Linear):
    cancelled: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight - self.cancelled, self.bias)


class _CancellingConv(nn.Conv2d):
    cancelled: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight - self.cancelled, self.bias)


def add_cancelled_noise(layer: nn.Linear | nn.Conv2d, factor: float) -> None:
    """Enlarge the weights with noise that the layer subtracts again.

    In very wide and in pretrained networks most of a weight's norm has little to do with the task,
    so a step that is tiny beside the weights still changes the outputs. This gives a small network
    the same trait.
    """
    layer.register_buffer("cancelled", factor * layer.weight.std() * torch.randn_like(layer.weight))
    layer.weight.add_(layer.cancelled)  # type: ignore[arg-type]
    layer.__class__ = _CancellingLinear if isinstance(layer, nn.Linear) else _CancellingConv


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


class Shortcut(nn.Module):
    """A residual block that ends in its activation, as those of image classifiers do."""

    def __init__(self, branch: nn.Module, skip: nn.Module) -> None:
        super().__init__()
        self.branch, self.skip = branch, skip

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.skip(x)).relu()


def deep_convnet(
    outputs: int, width: int, blocks: Sequence[int], kind: str, batch_norm: bool, he_init: bool
) -> nn.Sequential:
    """For 16x16 images. `blocks` counts those of each stage; the first stage sees 4x4 maps."""

    def conv(inputs: int, channels: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        layer = nn.Conv2d(inputs, channels, size, stride, size // 2, groups=groups, bias=False)
        if he_init:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        norm = nn.BatchNorm2d(channels) if batch_norm else nn.GroupNorm(2, channels)
        return nn.Sequential(layer, norm)

    def block(inputs: int, channels: int, size: int, stride: int) -> nn.Module:
        if kind in ("plain", "residual"):
            convs = [conv(inputs, channels, size, stride), conv(channels, channels, size)]
        else:
            inner, groups = (channels // 2, 1) if kind == "bottleneck" else (2 * inputs,) * 2
            middle = conv(inner, inner, size, stride, groups)
            convs = [conv(inputs, inner, 1), middle, conv(inner, channels, 1)]
        branch = nn.Sequential(*[part for layer in convs for part in (layer, nn.ReLU())][:-1])
        if kind == "plain":
            return branch.append(nn.ReLU())
        same = inputs == channels
        return Shortcut(branch, nn.Identity() if same else conv(inputs, channels, 1, stride))

    layers, channels = [conv(1, width, 5, 2), nn.MaxPool2d(2), nn.ReLU()], width
    for stage, count in enumerate(blocks):
        for i in range(count):
            single_pixel = (stage, i) > (2, 0)
            stride = 2 if stage and not i else 1
            layers.append(block(channels, width << stage, 1 if single_pixel else 3, stride))
            channels = width << stage
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *pool, nn.Linear(channels, outputs))


class Tokens(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, std: float) -> None:
        super().__init__()
        self.tokens = nn.Parameter(std * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(std * torch.randn(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.embedding(x, self.tokens) + self.positions


class Attention(nn.Module):
    """Written out, because the fused attention kernels do not stack."""

    mask: Tensor

    def __init__(self, length: int, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.full((length, length), -1e9 * causal).triu(1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT / math.sqrt(q.shape[-1]) + self.mask).softmax(-1)
        return self.merge((attention @ v).transpose(1, 2).flatten(2))


def _blocks(length: int, width: int, depth: int, norm_first: bool, causal: bool) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for _ in range(depth):
        feed = [nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)]
        for block in ([Attention(length, width, 2, causal)], feed):
            norm = nn.LayerNorm(width)
            layers += [Residual(norm, *block)] if norm_first else [Residual(*block), norm]
    return [*layers, nn.LayerNorm(width)] if norm_first else layers


def transformer(
    vocabulary: int, length: int, width: int, depth: int, norm_first: bool, embedding_std: float
) -> nn.Sequential:
    return nn.Sequential(
        Tokens(vocabulary, length, width, embedding_std),
        *_blocks(length, width, depth, norm_first, causal=True),
        nn.Linear(width, vocabulary),
    )


class Patches(nn.Module):
    """A class token, then the nine 4x4 patches of a 12x12 image."""

    def __init__(self, width: int, std: float) -> None:
        super().__init__()
        self.embed, self.positions = (
            nn.Linear(16, width),
            nn.Parameter(std * torch.randn(10, width)),
        )

    def forward(self, x: Tensor) -> Tensor:
        patches = x.reshape(-1, 3, 4, 3, 4).transpose(2, 3).reshape(-1, 9, 16)
        return nn.functional.pad(self.embed(patches), (0, 0, 1, 0)) + self.positions


class ClassToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


def patch_transformer(
    outputs: int, width: int, depth: int, norm_first: bool, position_std: float
) -> nn.Sequential:
    return nn.Sequential(
        Patches(width, position_std),
        *_blocks(10, width, depth, norm_first, causal=False),
        ClassToken(),
        nn.Linear(width, outputs),
    )


class Recurrent(nn.Module):
    """An LSTM layer, written out, because `nn.LSTM` does not stack."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.read, self.recall = nn.Linear(inputs, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = cell = x.new_zeros(len(x), self.recall.in_features)
        states = []
        for read in self.read(x).unbind(1):
            gates, candidate = (read + self.recall(hidden)).tensor_split([3 * cell.shape[1]], 1)
            keep, write, show = gates.sigmoid().chunk(3, 1)
            cell = keep * cell + write * candidate.tanh()
            states.append(hidden := show * cell.tanh())
        return torch.stack(states, 1)


def recurrent(vocabulary: int, length: int, width: int, embedding_std: float) -> nn.Sequential:
    tokens = Tokens(vocabulary, length, width // 2, embedding_std)
    return nn.Sequential(tokens, Recurrent(width // 2, width), nn.Linear(width, vocabulary))
