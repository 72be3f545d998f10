"""A Conv2d for one small input size, run as matrix products over the taps that touch data."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lrpilot.fast.plans import Axis, plan_axis


def axes_of(conv: nn.Conv2d, size: tuple[int, int]) -> tuple[Axis, Axis]:
    rows, columns = (
        Axis(size[i], conv.kernel_size[i], conv.stride[i], int(conv.padding[i]), conv.dilation[i])
        for i in range(2)
    )
    return rows, columns


class _WithZeroGradient(torch.autograd.Function):
    """Passes `live` through and gives `dead` the zero gradient that it has in a stock layer."""

    @staticmethod
    def forward(ctx: Any, live: Tensor, dead: Tensor) -> Tensor:
        ctx.dead_shape = dead.shape
        return live.view_as(live)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad.new_zeros(ctx.dead_shape)


class SmallMapConv(nn.Module):
    """Stands in for a Conv2d, and has the same `state_dict`.

    The kernel is held as `live` taps, [taps, in, out], and `dead` ones, which only ever meet
    padding. Those lie flat, so that `PilotLR` does not take them for a layer. With `weight_decay`
    they get a zero gradient, so that any optimizer decays them as it would in the stock layer;
    without, they get none and the optimizer skips them.
    """

    def __init__(self, conv: nn.Conv2d, size: tuple[int, int], weight_decay: bool) -> None:
        super().__init__()
        self.size, self.weight_decay, self.shape = size, weight_decay, conv.weight.shape
        self.geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation)
        rows, columns = axes_of(conv, size)
        self.output_size = (rows.outputs, columns.outputs)
        self.live_taps = [i * columns.kernel + j for i in rows.taps for j in columns.taps]
        self.dead_taps = sorted(set(range(rows.kernel * columns.kernel)) - set(self.live_taps))
        self.slots = np.argsort(self.live_taps + self.dead_taps).tolist()  # tap -> stored position

        live, dead = self._split(conv.weight.detach())
        self.live = nn.Parameter(live, conv.weight.requires_grad)
        self.dead = nn.Parameter(dead, conv.weight.requires_grad) if self.dead_taps else None
        self.bias = conv.bias
        self.train(conv.training)

        self.dense = rows.dense and columns.dense
        self.constants = self._sources(rows, columns) if self.dense else self._plan(rows, columns)
        # Toom-Cook's large coefficients magnify rounding more than half precision can afford.
        self.bears_half = self.dense or all(np.isin(c, (-1, 0, 1)).all() for c in self.constants)
        self._placed: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def _sources(self, rows: Axis, columns: Axis) -> list[np.ndarray]:
        """The input position under each live tap of each output. Empty if that is all, in order."""
        down, across = (
            np.array([source for _, _, source in axis.pairs]).reshape(axis.outputs, -1)
            for axis in (rows, columns)
        )
        sources = (down[:, None, :, None] * columns.size + across[None, :, None, :]).ravel()
        return [] if np.array_equal(sources, np.arange(rows.size * columns.size)) else [sources]

    def _plan(self, rows: Axis, columns: Axis) -> list[np.ndarray]:
        down, across = plan_axis(rows), plan_axis(columns)
        if down is None or across is None:
            raise ValueError(f"no plan for a {self.size} input; use accelerate() to pick layers")
        pairs = (
            (down.spread, across.spread),
            (down.mix, across.mix),
            (down.collect, across.collect),
        )
        return [np.kron(*pair) for pair in pairs]

    def _split(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        taps = weight.flatten(2).permute(2, 1, 0)
        return taps[self.live_taps].contiguous(), taps[self.dead_taps].flatten()

    @property
    def weight(self) -> Tensor:
        """The kernel in the stock shape, with a gradient."""
        taps: Tensor = self.live
        if self.dead is not None:
            taps = torch.cat([taps, self.dead.view(-1, *taps.shape[1:])])[self.slots]
        return taps.permute(2, 1, 0).reshape(self.shape)

    def locate(self, index: Tensor) -> Tensor:
        """Map flat positions in the stock kernel to flat positions in `live`; -1 where dead."""
        out, into, row, column = torch.unravel_index(index, self.shape)
        slot = torch.tensor(self.slots)[row * self.shape[3] + column]
        position = (slot * self.shape[1] + into) * self.shape[0] + out
        return torch.where(slot < len(self.live_taps), position, -1)

    def _constants_for(self, x: Tensor) -> list[Tensor]:
        # Not buffers: those would stay rounded to float32 after `.double()`.
        key = (x.device, x.dtype)
        if key not in self._placed:
            with torch.inference_mode(False):
                dtype = torch.long if self.dense else x.dtype
                self._placed[key] = [torch.tensor(c).to(x.device, dtype) for c in self.constants]
        return self._placed[key]

    def forward(self, x: Tensor) -> Tensor:
        coarse = x.element_size() < 4 or torch.is_autocast_enabled(x.device.type)
        if x.shape[2:] != self.size or not len(x) or (coarse and not self.bears_half):
            return F.conv2d(x, self.weight, self.bias, *self.geometry)
        live: Tensor = self.live
        if self.weight_decay and self.dead is not None:
            live = _WithZeroGradient.apply(live, self.dead)
        # [batch, positions, in], which costs nothing if `x` is channels-last.
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
        y = self._one_product(pixels, live) if self.dense else self._planned(pixels, live)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.permute(0, 3, 1, 2)

    def _one_product(self, pixels: Tensor, live: Tensor) -> Tensor:
        for sources in self._constants_for(pixels):
            pixels = pixels.index_select(1, sources)
        kernel = live.flatten(0, 1)
        return (pixels.reshape(-1, len(kernel)) @ kernel).view(len(pixels), *self.output_size, -1)

    def _planned(self, pixels: Tensor, live: Tensor) -> Tensor:
        spread, mix, collect = self._constants_for(pixels)
        batch, (out, into) = len(pixels), self.shape[:2]
        inputs = torch.bmm(spread.expand(batch, -1, -1), pixels)
        kernels = (mix @ live.flatten(1)).view(-1, into, out)
        products = torch.bmm(inputs.transpose(0, 1), kernels)  # [products, batch, out]
        y = torch.bmm(collect.expand(batch, -1, -1), products.transpose(0, 1))
        return y.view(batch, *self.output_size, out)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight.detach().contiguous()
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias if keep_vars else self.bias.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.shape == self.shape:
            state_dict[prefix + "live"], dead = self._split(state_dict.pop(prefix + "weight"))
            if self.dead is not None:
                state_dict[prefix + "dead"] = dead
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.shape)}, input={self.size}, live_taps={len(self.live_taps)}"
