"""Short tasks to train a controller on, for benchmarks/controls.py.

The learning flags were chosen on the `tiny_` ones; the others are reported on. CIFAR-10 is read
from the environment variable CIFAR10, and the pretrained weights come from huggingface.co.
"""

import copy
import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.recipes import language, vision
from benchmarks.recipes.parts import cifar_name, images, recipe
from lrpilot.commands.compare.settings import Job
from lrpilot.tasks.examples import Examples, TaskData
from lrpilot.tasks.family import networks, problems
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

ADAMW = functools.partial(torch.optim.AdamW, weight_decay=0.01, fused=True)


def _task(name, model, parts, batch_size, steps, **more):
    return recipe(name, model, parts, ADAMW, batch_size, steps, **more)


def _cifar(*counts):
    return images(cifar_name(), *counts)


def resnet18(device):
    return dataclasses.replace(vision.resnet18(device), steps=150)


def convnet(device):
    def build():
        layers = [
            (nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in ((3, 16, 2), (16, 32, 1), (32, 32, 2), (32, 64, 2))
        ]
        model = nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(256, 10))
        return model.to(memory_format=torch.channels_last)

    parts = [(F.avg_pool2d(x, 2), y) for x, y in _cifar(10000, 1000, 4000)]
    return _task("convnet on CIFAR-10 at 16x16", build, parts, 32, 150)


def transformer(device):
    parts, build = language.letters(), functools.partial(language.Transformer, width=32, depth=2)
    return _task("transformer language model", build, parts, 4, 150, clip=1.0)


def fine_tuning(device):
    """The second stage of an ImageNet ResNet18 and a new head, on the frozen first stage's maps."""
    resnet = vision.imagenet_resnet18().eval()
    if not (kept := Path(__file__).parent.parent / "runs/first-stage.pt").exists():
        stage = nn.Sequential(*list(resnet.children())[:5]).requires_grad_(False)
        maps = [(torch.cat([*map(stage, x.split(100))]), y) for x, y in _cifar(4000, 500, 2000)]
        kept.parent.mkdir(exist_ok=True)
        torch.save(maps, kept)

    def build():
        stage = nn.Sequential(*map(copy.deepcopy, resnet.layer2)).train()
        return nn.Sequential(stage, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(512, 10))

    return _task("fine-tuning ResNet18's second stage", build, torch.load(kept), 12, 60)


def _tiny(name, problem, build, optimizer, batch_size):
    parts = (slice(-problems.VAL_SIZE), slice(-problems.VAL_SIZE, None))
    train, val = (Examples(problem.x[rows], problem.y[rows]) for rows in parts)
    data = TaskData(train, val, val, problem.outputs)
    return TensorTask(name, build, data, optimizer, batch_size, steps=90)


def tiny_convnet(device):
    build = functools.partial(networks.convnet, 10, 16, 2, True, True)
    problem = problems.images(np.random.default_rng(5), 8)
    return _tiny("tiny convnet", problem, build, OptimizerSpec(), 32)


def tiny_transformer(device):
    problem = problems.sequences(np.random.default_rng(4), 8)
    build = functools.partial(networks.transformer, problem.outputs, 8, 32, 1, True, 0.02)
    return _tiny("tiny transformer", problem, build, OptimizerSpec("adamw", 0.01), 16)


def tiny_sgd(device):
    build = functools.partial(networks.mlp, 100, 10, 64, 3, "layer", "relu", False)
    problem = problems.images(np.random.default_rng(5), 10)
    return _tiny("tiny MLP with SGD", problem, build, OptimizerSpec("sgd"), 32)


def mlp(device):
    return Job(architecture="mlp", steps=150, device=str(device)).build()
