"""Tasks that no controller is trained or selected on, for `lrpilot compare --task`.

Those on CIFAR-10 read it from the environment variable CIFAR10, which is anything that `--dataset`
takes. The pretrained network is downloaded from huggingface.co, unless RESNET18_WEIGHTS names the
file.
"""

import dataclasses
import os
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from lrpilot.envs.options import TaskOptions
from lrpilot.tasks.examples import Examples, TaskData
from lrpilot.tasks.making import make_task
from lrpilot.tasks.tensors import OptimizerSpec, TensorTask

ADAMW = OptimizerSpec("adamw", weight_decay=0.01)
CONTEXT = 64


def _cifar(device, steps, **options):
    dataset = os.environ.get("CIFAR10", "cifar10")
    task = make_task(TaskOptions(dataset=dataset, **options), device, steps, 1)
    return dataclasses.replace(task, name=task.name.replace(dataset, "CIFAR-10"))


def resnet18(device):
    return _cifar(device, 300)


def resnet18_long(device):
    return _cifar(device, 3000, augment=True)


def resnet18_sgd(device):
    return _cifar(device, 400, trainee_optimizer="sgd", weight_decay=5e-4, batch_size=64)


def lenet5_sgd(device):
    return _cifar(device, 1500, architecture="lenet5", trainee_optimizer="sgd", batch_size=64)


def fine_tuning(device):
    """An ImageNet ResNet18 (timm's a1 recipe) with a new head."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = os.environ.get("RESNET18_WEIGHTS")
    weights = load_file(path or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def build():
        model = torchvision.models.resnet18()
        model.load_state_dict(weights)
        model.fc = nn.Linear(512, 10)
        return model

    name = "pretrained resnet18 on CIFAR-10"
    return dataclasses.replace(_cifar(device, 200), name=name, build=build, optimizer=ADAMW)


def colourising(device):
    """Regression: a convolutional network predicts the colours of grey photographs."""
    task = _cifar(device, 500, architecture="mlp")

    def grey_to_colour(examples, count):
        x = F.avg_pool2d(examples.batch(torch.arange(count, device=device))[0], 2)
        grey = x.mean(1, keepdim=True)
        return Examples(grey, x - grey)

    def build():
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 4, 2, 1), nn.GroupNorm(4, 32), nn.SiLU()),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.GroupNorm(4, 64), nn.SiLU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1)),
        )

    parts = zip((task.data.train, task.data.val, task.data.test), (20000, 1000, 2000), strict=True)
    data = TaskData(*(grey_to_colour(*part) for part in parts), outputs=3)
    return dataclasses.replace(task, name="colourising CIFAR-10", build=build, data=data)


def friedman(device):
    """Regression: Friedman's first benchmark function (1991), with its targets left unscaled."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(24000, 10, generator=generator)
    a, b, c, d, e = x.T[:5]
    y = 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    y = (y + torch.randn(len(y), generator=generator))[:, None]
    parts = zip(x.split((20000, 2000, 2000)), y.split((20000, 2000, 2000)), strict=True)
    data = TaskData(*(Examples(x.to(device), y.to(device)) for x, y in parts), outputs=1)

    def build():
        return torchvision.ops.MLP(10, [128, 128, 128, 1], activation_layer=nn.SiLU)

    return TensorTask("MLP on Friedman #1", build, data, OptimizerSpec(), batch_size=64, steps=2000)


def text(device):
    """Python's language reference, as bytes. Blocks are dealt out, so that no part overlaps."""
    paragraphs = dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    letters = torch.tensor(list("\n\n".join(paragraphs).encode("ascii", "ignore")))
    blocks = letters[: len(letters) // 1024 * 1024].view(-1, 1024)
    turn = torch.arange(len(blocks)) % 12

    def windows(chosen, stride):
        rows = blocks[chosen].unfold(1, CONTEXT + 1, stride).flatten(0, 1).to(device)
        return Examples(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())

    parts = windows(turn > 1, 8), windows(turn == 0, CONTEXT), windows(turn == 1, CONTEXT)
    return TaskData(*parts, outputs=128)


class Transformer(nn.Module):
    def __init__(self, width=96, depth=3):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        x = self.tokens(x) + self.positions.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.tokens = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, x):
        return self.head(self.lstm(self.tokens(x))[0])


def transformer_lm(device):
    return TensorTask("transformer language model", Transformer, text(device), ADAMW, 8, 500)


def lstm_lm(device):
    return TensorTask("LSTM language model", Recurrent, text(device), OptimizerSpec(), 16, 500)
