"""A fixed, small sample of a model's weights, whatever its size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrpilot.control.controls import ROLES, VECTOR_ROLES
from lrpilot.control.features import network_features
from lrpilot.control.rules import Reading
from lrpilot.optim.shards import is_sharded
from lrpilot.watch.groups import role_of
from lrpilot.watch.shards import coordinates, read_shard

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


class SamplePlan(NamedTuple):
    """Which coordinates are read: a row for each chosen matrix, then one of gains and of biases."""

    picks: list[tuple[int, Tensor]]  # a tensor's position, and flat indices into it
    weights_per_sample: np.ndarray  # for the matrices' rows
    network: list[float]
    roles: list[str | None]  # of every row

    @property
    def output_row(self) -> int:
        return len(self.weights_per_sample) - 1

    def reading(self, sample: np.ndarray) -> Reading:
        return Reading((), sample, self.weights_per_sample, network=self.network, roles=self.roles)


def plan_sample(shapes: Sequence[torch.Size], roles: Sequence[str | None]) -> SamplePlan:
    """Tensors with roles must come in the order of ROLES."""
    # A gain that is shaped like [1, C, 1, 1] is no matrix.
    pairs = zip(shapes, roles, strict=True)
    shapes = [torch.Size([s.numel()]) if role in VECTOR_ROLES else s for s, role in pairs]
    picks, weights_per_sample = choose_coordinates(shapes)
    for wanted in VECTOR_ROLES:
        if found := [i for i, role in enumerate(roles) if role == wanted and shapes[i].numel()]:
            i = found[(len(found) - 1) // 2]
            picks.append((i, torch.arange(COORDINATES, device="cpu") % shapes[i].numel()))
    rows = [roles[i] for i, _ in picks]
    return SamplePlan(picks, weights_per_sample, network_features(shapes), rows)


def probe_groups(groups: Sequence[dict[str, Any]]) -> tuple["Probe", SamplePlan]:
    """A probe of the weights that learn in an optimizer's groups."""
    ordered = sorted(groups, key=lambda group: ROLES.index(role_of(group) or "middle"))
    everything = [
        (p, role_of(group)) for group in ordered for p in group["params"] if not is_lazy(p)
    ]
    tensors, roles = zip(
        *([x for x in everything if x[0].requires_grad] or everything), strict=True
    )
    plan = plan_sample([tensor.shape for tensor in tensors], roles)
    return Probe([(tensors[i], index) for i, index in plan.picks]), plan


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

    def gradients(self, held: Sequence[Tensor | None] | None = None) -> Tensor:
        """Those in `grad`, unless others are given."""
        return self._read(held or [tensor.grad for tensor in self.tensors]).detach() * self.live

    def _read(self, tensors: Sequence[Tensor | None]) -> Tensor:
        device = self.tensors[0].device  # the model may have moved since the probe was made
        self.index, self.live = self.index.to(device), self.live.to(device)
        rows = []
        for tensor, index in zip(tensors, self.index, strict=True):
            if tensor is None:
                rows.append(torch.zeros(COORDINATES, dtype=torch.float32, device=device))
            else:
                values = _values_at(tensor, index.to(tensor.device))
                rows.append(values.real.to(device, torch.float32))
        return torch.stack(rows)


def _values_at(tensor: Tensor, index: Tensor) -> Tensor:
    """`Tensor.take`, which MPS lacks, for any layout and with no copy of the tensor."""
    if is_sharded(tensor):
        return read_shard(tensor, index)
    if tensor.layout != torch.strided:
        width = tensor.numel() // len(tensor)
        rows = tensor.to_sparse_coo().index_select(0, index // width).to_dense()
        return rows.reshape(len(index), width).gather(1, (index % width)[:, None])[:, 0]
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, index)
    return tensor[coordinates(index, tensor.shape)]
