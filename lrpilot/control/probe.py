"""A fixed, small sample of a model's weights, whatever its size."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LAYERS = 16
COORDINATES = 512


def choose_coordinates(shapes: Sequence[torch.Size]) -> tuple[list[tuple[int, Tensor]], np.ndarray]:
    """Pick (tensor position, flat indices) from evenly spaced matrices, first and last included.

    Also returns how many of the model's weights one sampled coordinate of each stands for.
    """
    filled = [i for i, shape in enumerate(shapes) if shape.numel()]
    matrices = [i for i in filled if len(shapes[i]) > 1] or filled
    spots = np.linspace(0, len(matrices) - 1, min(LAYERS, len(matrices))).round().astype(int)
    positions = [matrices[spot] for spot in spots]
    generator = torch.Generator().manual_seed(0)
    picks = [
        (i, torch.randint(shapes[i].numel(), (COORDINATES,), generator=generator, device="cpu"))
        for i in positions
    ]
    sizes = np.array([shapes[i].numel() for i in positions], dtype=np.float64)
    return picks, sizes * len(matrices) / len(positions) / COORDINATES


class Probe:
    """Reads chosen coordinates as [layers, COORDINATES] tensors, without waiting for the device.

    A negative index marks a coordinate that never gets a gradient.
    """

    def __init__(self, picks: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.tensors = [tensor for tensor, _ in picks]
        index = torch.stack([index for _, index in picks])
        self.index, self.live = index.clamp(min=0), index >= 0

    def weights(self) -> Tensor:
        return self._read([tensor.detach() for tensor in self.tensors])

    def gradients(self) -> Tensor:
        return self._read([tensor.grad for tensor in self.tensors]) * self.live

    def _read(self, tensors: Sequence[Tensor | None]) -> Tensor:
        device = self.tensors[0].device  # the model may have moved since the probe was made
        self.index, self.live = self.index.to(device), self.live.to(device)
        rows = []
        for tensor, index in zip(tensors, self.index, strict=True):
            if tensor is None:
                rows.append(torch.zeros(COORDINATES, device=device))
            else:
                dense = tensor.to_dense() if tensor.is_sparse else tensor
                rows.append(dense.take(index.to(dense.device)).to(device, torch.float32))
        return torch.stack(rows)
