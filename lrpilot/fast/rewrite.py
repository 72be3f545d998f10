"""Chooses, by shape and device, which convolutions of a module to replace."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from lrpilot.fast.conv import SmallMapConv, axes_of
from lrpilot.fast.plans import plan_axis
from lrpilot.fast.pooling import pool_before_relu

# Below this, a plan's transforms cost more than the products that they save.
_MIN_CHANNELS = 64
_MAX_SIDE = 8


def accelerate(module: nn.Module, example: Tensor, *, weight_decay: bool = True) -> nn.Module:
    """Rewrite `module` in place for inputs shaped like `example`, and return it.

    Outputs, gradients and `state_dict` stay the same, up to rounding. Build the optimizer
    afterwards. `weight_decay=False` promises that the optimizer leaves a weight alone while its
    gradient is zero, which lets it skip the taps that never touch data.
    """
    pool_before_relu(module)
    holder = nn.Sequential(module)
    sizes, expected = _trace(holder, example)
    uses = Counter(id(p) for _, p in holder.named_parameters(remove_duplicate=False))
    replaced = {}
    for name, conv in list(holder.named_modules()):
        if type(conv) is nn.Conv2d and len(sizes[conv]) == 1 and uses[id(conv.weight)] == 1:
            (size,) = sizes[conv]
            if _worth_replacing(conv, size):
                replaced[name] = conv
                holder.set_submodule(name, SmallMapConv(conv, size, weight_decay))
    _lay_out(holder, torch.channels_last)
    try:
        same_shape = _trace(holder, example)[1] == expected
    except (RuntimeError, AttributeError):
        same_shape = False
    if not same_shape:
        # The module needs stock layers: it calls `.view` on a feature map, say.
        for name, conv in replaced.items():
            holder.set_submodule(name, conv)
        _lay_out(holder, torch.contiguous_format)
    return holder[0]


def _lay_out(module: nn.Module, layout: torch.memory_format) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=layout)  # type: ignore[call-overload]


def _trace(module: nn.Module, example: Tensor) -> tuple[dict[nn.Module, set], torch.Size | None]:
    """The input sizes that each convolution sees, and the output's shape. Changes no state."""
    sizes: dict[nn.Module, set] = defaultdict(set)
    modes = {layer: layer.training for layer in module.modules()}
    hooks = [
        layer.register_forward_pre_hook(lambda conv, x: sizes[conv].add(tuple(x[0].shape[-2:])))
        for layer in modes
        if isinstance(layer, nn.Conv2d)
    ]
    try:
        with torch.no_grad():
            return sizes, getattr(module.eval()(example), "shape", None)
    finally:
        for hook in hooks:
            hook.remove()
        for layer, mode in modes.items():
            layer.training = mode


def _worth_replacing(conv: nn.Conv2d, size: tuple[int, int]) -> bool:
    hooked = conv._forward_hooks or conv._forward_pre_hooks or conv._backward_hooks
    if hooked or conv.groups != 1 or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return False
    if min(conv.in_channels, conv.out_channels) < _MIN_CHANNELS or max(size) > _MAX_SIDE:
        return False
    axes = axes_of(conv, size)
    if not all(axis.taps for axis in axes):
        return False
    dense = all(axis.dense for axis in axes)
    if conv.weight.device.type != "cpu":
        # cuDNN is hard to beat, but dropping dead taps still saves casts and optimizer work.
        return dense and any(len(axis.taps) < axis.kernel for axis in axes)
    if dense:
        return all(axis.outputs == 1 or len(axis.taps) == 1 for axis in axes)
    return all(plan_axis(axis) is not None for axis in axes)
