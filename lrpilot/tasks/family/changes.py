"""What people do to a network before they train it. Each takes a builder, and returns a model."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lrpilot.tasks.family.networks import ACTIVATIONS
from lrpilot.tasks.family.problems import log_uniform

Build = Callable[[], nn.Module]


def _replace(model: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    for owner in list(model.modules()):
        for name, layer in list(owner.named_children()):
            setattr(owner, name, change(layer))
    return model


def _last_linear(model: nn.Module) -> nn.Module:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]


def with_dropout(build: Build, share: float) -> nn.Module:
    def change(layer: nn.Module) -> nn.Module:
        activates = type(layer) in ACTIVATIONS.values()
        return nn.Sequential(layer, nn.Dropout(share)) if activates else layer

    return _replace(build(), change)


def head_only(build: Build) -> nn.Module:
    model = build().requires_grad_(False)
    _last_linear(model).requires_grad_(True)
    return model


class Adapted(nn.Module):
    """A frozen layer plus a product of low rank, which starts at zero (LoRA, Hu et al. 2021)."""

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.base_layer, self.scale = layer, scale
        self.in_features = layer.in_features
        self.lora_a = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x).add(self.lora_b(self.lora_a(x)), alpha=self.scale)


def with_adapters(
    build: Build, rank: int, scale: float, names: str = "", trains_head: bool = True
) -> nn.Module:
    """On the linear layers whose name has one of the words in `names`, or on all but the head."""
    model = head_only(build) if trains_head else build().requires_grad_(False)
    head, words = _last_linear(model), names.split() or [""]
    chosen = {
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer is not head and any(w in name for w in words)
    }
    return _replace(model, lambda x: Adapted(x, rank, scale) if x in chosen else x)  # type: ignore[arg-type]


@torch.no_grad()
def in_other_units(build: Build, seed: int) -> nn.Module:
    """The same function from larger or smaller weights. Layers of one name share a factor.

    Where a model leaves the usual scalings out of its layers, its weights make up for them.
    """
    model, rng = build(), np.random.default_rng([seed, 5])
    common = log_uniform(rng, 0.5, 10)
    factors: dict[str, float] = defaultdict(lambda: common * rng.lognormal(0, 0.7))
    for name, layer in list(model.named_modules()):
        factor = factors[name.rpartition(".")[2]]
        if isinstance(layer, nn.Embedding):
            layer.weight.mul_(factor := factor * log_uniform(rng, 1, 100))
            layer.register_forward_hook(lambda _, x, y, factor=factor: y / factor)
        elif isinstance(layer, nn.Linear | nn.Conv2d) and name != "head":
            layer.weight.mul_(factor)
            layer.register_forward_pre_hook(lambda _, x, factor=factor: x[0] / factor)
    return model


@torch.no_grad()
def with_heavy_tails(build: Build, spread: float) -> nn.Module:
    """Long training leaves a few large weights. Here they go where they cancel."""
    model = build()
    for layer in model.modules():
        if torch.is_tensor(noise := getattr(layer, "cancelled", None)):
            more = noise * ((spread * torch.randn_like(noise) - spread**2).exp() - 1)
            for tensor in (layer.get_parameter("weight"), noise):
                tensor.add_(more)
    return model
