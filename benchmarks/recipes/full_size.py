"""Recipes of real size, for a GPU. No controller is trained or selected on them."""

import dataclasses
import functools
import sysconfig
from pathlib import Path

import torch
import torchvision

from benchmarks.recipes.language import CONTEXT, Transformer
from benchmarks.recipes.parts import ADAMW, classifier
from benchmarks.recipes.vision import cifar_task
from lrpilot.tasks.tensors import OptimizerSpec

_EPOCH = 180  # steps of 256


def resnet18_20_epochs(device):
    return cifar_task(device, 20 * _EPOCH, batch_size=256, augment=True)


def vit_20_epochs(device):
    build = functools.partial(
        torchvision.models.VisionTransformer, 32, 4, 8, 4, 256, 1024, num_classes=10
    )
    changed = {"name": "ViT on CIFAR-10", "build": build, "optimizer": OptimizerSpec("adamw", 0.05)}
    return dataclasses.replace(resnet18_20_epochs(device), **changed)


def _language_model(name, width, depth):
    """On the source of Python's standard library, as bytes."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if "site-packages" not in path.parts)
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, paths))), dtype=torch.uint8)
    rows = text.clamp(max=127).long().unfold(0, CONTEXT + 1, CONTEXT)
    turn = torch.arange(len(rows)) // 64 % 100
    parts = [(rows[kept, :-1], rows[kept, 1:]) for kept in (turn > 1, turn == 0, turn == 1)]
    build = functools.partial(Transformer, width, depth)
    return classifier(name, build, parts, ADAMW, 128, 3000, clip=1.0)


def language_model_10m(device):
    return _language_model("language model of 10 million weights", 384, 6)


def language_model_100m(device):
    return _language_model("language model of 100 million weights", 768, 14)
