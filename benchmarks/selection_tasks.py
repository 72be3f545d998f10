"""Large tasks for choosing between controllers, for `lrpilot compare --task`.

The family's networks are small, so its own score says little about transfer. These are neither
trained on nor reported on, and none uses ResNet18 or CIFAR-10. The pretrained networks are
downloaded from huggingface.co.
"""

import copy
import inspect
import re

import numpy as np
import torch
import torchvision
from torch import nn

from lrpilot.tasks.examples import Examples, TaskData
from lrpilot.tasks.family import problems
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

ADAM, ADAMW = OptimizerSpec(), OptimizerSpec("adamw", weight_decay=0.01)


def _split(x, y, outputs, device, held_out=problems.VAL_SIZE):
    val = Examples(x[-held_out:].to(device), y[-held_out:].to(device))
    return TaskData(Examples(x[:-held_out].to(device), y[:-held_out].to(device)), val, val, outputs)


def _clutter(device):
    """Cluttered clothes of 28x28, each in a colour of its own."""
    problem = problems.images(np.random.default_rng(5), 28)
    tint = 0.5 + torch.rand(len(problem.y), 3, 1, 1, generator=torch.Generator().manual_seed(0))
    return _split(problem.x * tint, problem.y, 10, device)


def resnet34(device):
    def build():
        return torchvision.models.resnet34(num_classes=10)

    return TensorTask("resnet34 on clutter", build, _clutter(device), ADAM, 32, 250)


def resnet10_sgd(device):
    def build():
        return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)

    return TensorTask("resnet10 on clutter", build, _clutter(device), OptimizerSpec("sgd"), 32, 250)


def plain_convnet(device):
    def build():
        layers = [nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()]
        head = [nn.Linear(64 * 49, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10)]
        return nn.Sequential(*layers, nn.Flatten(), *head)

    return TensorTask("convnet with dropout on clutter", build, _clutter(device), ADAM, 32, 300)


def vision_transformer(device):
    def build():
        return torchvision.models.VisionTransformer(28, 7, 4, 4, 128, 256, num_classes=10)

    return TensorTask("vision transformer on clutter", build, _clutter(device), ADAMW, 16, 250)


def pretrained_resnet50(device):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))

    def build():
        model = torchvision.models.resnet50()
        model.load_state_dict(weights)
        model.fc = nn.Linear(2048, 10)
        return model

    return TensorTask("pretrained resnet50 on clutter", build, _clutter(device), ADAMW, 24, 100)


class _Classifier(nn.Module):
    def __init__(self, encoder, classes):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, x):
        return self.head(self.encoder(x).last_hidden_state.mean(1))


def pretrained_minilm(device):
    """Which library does a piece of documentation come from?"""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sources = (np, np.random, np.linalg, torch, nn, torch.optim, torchvision.transforms)
    pieces = []
    for module in sources:
        docs = (inspect.getdoc(value) or "" for _, value in sorted(vars(module).items()))
        lines = dict.fromkeys(line for doc in docs for line in doc.splitlines())
        words = re.findall("[A-Za-z]{2,}", " ".join(lines))[:6000]
        tokens = tokenizer(words, is_split_into_words=True, verbose=False)["input_ids"]
        pieces.append(torch.tensor(tokens).unfold(0, 12, 12))
    y = torch.cat([torch.full((len(part),), label) for label, part in enumerate(pieces)])
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    data = _split(torch.cat(pieces)[order], y[order], len(sources), device)

    def build():
        return _Classifier(copy.deepcopy(encoder), len(sources)).train()

    return TensorTask("pretrained MiniLM on documentation", build, data, ADAMW, 12, 100)
