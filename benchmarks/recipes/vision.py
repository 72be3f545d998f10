"""Reported recipes on images. No controller is trained or selected on them."""

import dataclasses
import functools
import math

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.recipes.parts import ADAM, ADAMW, cifar_name, classifier, images, recipe
from lrpilot.envs.options import TaskOptions
from lrpilot.tasks.making import make_task


def cifar_task(device, steps, **options):
    task = make_task(TaskOptions(dataset=cifar_name(), **options), device, steps, 1)
    return dataclasses.replace(task, name=task.name.replace(cifar_name(), "CIFAR-10"))


def _smaller_test(task):
    few = {
        name: dataclasses.replace(part, x=part.x[:count], y=part.y[:count])
        for name, part, count in (("val", task.data.val, 1000), ("test", task.data.test, 2000))
    }
    return dataclasses.replace(task, data=dataclasses.replace(task.data, **few))


def _halved(*counts):
    return [(F.avg_pool2d(x, 2), y) for x, y in images(cifar_name(), *counts)]


def resnet18(device):
    return _smaller_test(cifar_task(device, 300))


def lenet5_sgd(device):
    options = {"architecture": "lenet5", "trainee_optimizer": "sgd", "batch_size": 64}
    return _smaller_test(cifar_task(device, 1000, **options))


def imagenet_resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def pretrained_resnet18(device):
    weights = imagenet_resnet18().state_dict()

    def build():
        model = torchvision.models.resnet18()
        model.load_state_dict(weights)
        model.fc = nn.Linear(512, 10)
        return model

    name = "ImageNet ResNet18 on CIFAR-10"
    return dataclasses.replace(_smaller_test(cifar_task(device, 150)), name=name, build=build)


def little_data(device):
    def build():
        return nn.Sequential(
            *(nn.Conv2d(3, 24, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(24, 48, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(768, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)),
        ).to(memory_format=torch.channels_last)

    name, parts = "convnet, 20 passes over 1,000 images", _halved(1000, 1000, 2000)
    return classifier(name, build, parts, ADAM, 40, 500, clip=1.0)


def vit(device):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)

    build = functools.partial(
        torchvision.models.VisionTransformer, 32, 8, 3, 4, 64, 128, num_classes=10
    )
    parts, optimizer = images(cifar_name(), 10000, 1000, 2000), ADAMW
    name = "vision transformer, smoothed labels"
    return classifier(name, build, parts, optimizer, 32, 250, loss, clip=1.0)


def contrastive(device):
    def view(x):
        moved = x.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3)).flip(3)
        return moved * (0.5 + torch.rand(len(x), 3, 1, 1)) + 0.7 * torch.randn(len(x), 3, 1, 1)

    def loss(model, batch):
        a, b = F.normalize(model(torch.cat([batch[0], view(batch[0])]))).chunk(2)
        return F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a), device=a.device))

    def build():
        return nn.Sequential(nn.Flatten(), torchvision.ops.MLP(768, [192, 192, 64], nn.BatchNorm1d))

    parts = _halved(20000, 1000, 2000)
    return recipe("contrastive learning, batch 256", build, parts, ADAMW, 256, 150, loss)


def _clothes():
    parts = images("fashion-mini", 10000, 1000, 2000)
    return [((x - x.min()) / (x.max() - x.min()),) for x, _ in parts]


class _UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.time = torchvision.ops.MLP(16, [64, 2 * width], activation_layer=nn.SiLU)
        self.first, self.down = nn.Conv2d(1, width, 3, 1, 1), nn.Conv2d(width, 2 * width, 4, 2, 1)
        self.middle = nn.Sequential(
            *(nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.Conv2d(2 * width, 2 * width, 3, 1, 1)),
            *(nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.ConvTranspose2d(2 * width, width, 4, 2, 1)),
        )
        self.last = nn.Conv2d(2 * width, 1, 3, 1, 1)

    def forward(self, x, t):
        waves = (t[:, None] * torch.arange(1, 17, device=t.device) * math.pi / 2).cos()
        skip = self.first(x)
        deep = self.middle(self.down(F.silu(skip)) + self.time(waves)[..., None, None])
        return self.last(F.silu(torch.cat([skip, deep], 1)))


def diffusion(device):
    def loss(model, batch):
        t, noise = torch.rand(len(batch[0])), torch.randn_like(batch[0])
        angle = (t * math.pi / 2)[:, None, None, None]
        return F.mse_loss(model(angle.cos() * batch[0] + angle.sin() * noise, t), noise)

    parts = [(2 * F.avg_pool2d(x, 2) - 1,) for (x,) in _clothes()]
    return recipe("diffusion U-Net", _UNet, parts, ADAMW, 16, 400, loss, clip=1.0)


class _Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = torchvision.ops.MLP(784, [200, 32])
        self.decode = torchvision.ops.MLP(16, [200, 784])

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        drawn = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return self.decode(drawn), (mean.square() + log_variance.exp() - 1 - log_variance) / 2


def vae(device):
    def loss(model, batch):
        logits, divergence = model(x := batch[0].flatten(1))
        return F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence.sum()

    return recipe(
        "variational autoencoder, summed loss", _Autoencoder, _clothes(), ADAM, 50, 500, loss
    )
