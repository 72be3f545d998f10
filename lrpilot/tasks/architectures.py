"""From an architecture's name to a function that builds it."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lrpilot.errors import UserError
from lrpilot.tasks.user_code import load_function

Builder = Callable[[tuple[int, ...], int], nn.Module]
STOCK_WIDTH = 64


def mlp(shape: tuple[int, ...], classes: int, width: int = STOCK_WIDTH) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


def lenet5(shape: tuple[int, ...], classes: int) -> nn.Module:
    padding = max(0, (33 - min(shape[1:])) // 2)  # the original pads its digits to 32x32
    area = math.prod(((side + 2 * padding - 4) // 2 - 4) // 2 for side in shape[1:])
    return nn.Sequential(
        nn.Conv2d(shape[0], 6, 5, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * area, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, classes),
    )


def _grey_to_colour(module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].expand(-1, 3, -1, -1),)


def _torchvision(name: str) -> Builder:
    def build(shape: tuple[int, ...], classes: int) -> nn.Module:
        from torchvision.models import get_model

        one_output = {"aux_logits": False, "init_weights": True}
        extra = one_output if name in ("googlenet", "inception_v3") else {}
        model = get_model(name, num_classes=classes, **extra)
        if shape[0] == 1:  # a hook, not a new stem, so that the weights fit the stock model
            model.register_forward_pre_hook(_grey_to_colour)
        return model

    return build


def resnet18(shape: tuple[int, ...], classes: int, width: int = STOCK_WIDTH) -> nn.Module:
    if width == STOCK_WIDTH:
        return _torchvision("resnet18")(shape, classes)
    from torchvision.models.resnet import BasicBlock, ResNet

    class ResNetOfWidth(ResNet):
        """torchvision fixes the channels of the stem and the stages, and initialises them last."""

        def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Module:
            if planes == STOCK_WIDTH:
                self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
                self.bn1, self.inplanes = nn.BatchNorm2d(width), width
            return super()._make_layer(block, planes // STOCK_WIDTH * width, *args, **kwargs)

    model = ResNetOfWidth(BasicBlock, [2, 2, 2, 2], num_classes=classes)
    model.fc = nn.Linear(8 * width, classes)
    if shape[0] == 1:
        model.register_forward_pre_hook(_grey_to_colour)
    return model


def resnet18_cifar(shape: tuple[int, ...], classes: int, width: int = STOCK_WIDTH) -> nn.Module:
    model = resnet18(shape, classes, width)
    model.conv1 = stem = nn.Conv2d(3, width, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    model.maxpool = nn.Identity()
    return model


_OWN: dict[str, Builder] = {"mlp": mlp, "lenet5": lenet5, "resnet18-cifar": resnet18_cifar}
_OF_ANY_WIDTH = {"resnet18": resnet18, "resnet18-cifar": resnet18_cifar, "mlp": mlp}


def find_builder(architecture: str, width: int | None = None) -> Builder:
    if width is not None and architecture in _OF_ANY_WIDTH:
        return functools.partial(_OF_ANY_WIDTH[architecture], width=width)
    if width is not None:
        raise UserError(
            f"{architecture} has one width. --width and --stand-in-widths are for "
            f"{', '.join(_OF_ANY_WIDTH)}; for another network, write a --task of each size."
        )
    if architecture in _OWN:
        return _OWN[architecture]
    if ":" in architecture:
        return load_function(architecture)
    import torchvision

    if architecture in torchvision.models.list_models(torchvision.models):
        return _torchvision(architecture)
    raise UserError(
        f"Unknown architecture {architecture!r}. Use resnet18, {', '.join(_OWN)}, the name of "
        "another torchvision classifier, or module:function."
    )
