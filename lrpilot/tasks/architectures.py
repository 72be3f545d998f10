"""From an architecture's name to a function that builds it."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from lrpilot.errors import UserError
from lrpilot.tasks.user_code import load_function

Builder = Callable[[tuple[int, ...], int], nn.Module]


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, classes),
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


def resnet18_cifar(shape: tuple[int, ...], classes: int) -> nn.Module:
    model = _torchvision("resnet18")(shape, classes)
    model.conv1 = stem = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    model.maxpool = nn.Identity()
    return model


_OWN: dict[str, Builder] = {"mlp": mlp, "lenet5": lenet5, "resnet18-cifar": resnet18_cifar}


def find_builder(architecture: str) -> Builder:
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
