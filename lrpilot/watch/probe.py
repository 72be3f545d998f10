"""What a decision reads of the weights. Most of it is a small sample, whatever the model's size."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrpilot.control.controls import ROLES, VECTOR_ROLES
from lrpilot.control.features import Reading
from lrpilot.optim.shards import local_part, shards_of
from lrpilot.optim.step import WhitenedAdamW

LAYERS = 16
COORDINATES = 512
_CHECKED = 2048  # weights of each matrix, in `find_constraints`

Groups = Sequence[dict[str, Any]]


def role_of(group: dict[str, Any]) -> str | None:
    return group["role"] if group.get("role") in ROLES else None


def network_features(shapes: Sequence[Sequence[int]]) -> list[float]:
    """What kind of network has these weights: steps that suit a convnet can ruin a transformer."""
    kernels = [len(shape) > 2 for shape in shapes if len(shape) > 1] or [False]
    # Capped near the family's deepest networks: further out, it would be a guess.
    return [sum(kernels) / len(kernels), math.log(min(len(kernels), 32))]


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
        return Reading(sample, self.weights_per_sample, network=self.network, roles=self.roles)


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


def probe_groups(groups: Groups) -> tuple["Probe", SamplePlan]:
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

    def weights(self, state: Mapping[Tensor, Any] | None = None) -> Tensor:
        """With Pilot's `state`, it includes the part of the steps that bfloat16 has yet to show."""
        values = self._read([tensor.detach() for tensor in self.tensors])
        rest = [state.get(tensor, {}).get("remainder") for tensor in self.tensors] if state else []
        return values + self._read(rest) if any(part is not None for part in rest) else values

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
    if hasattr(tensor, "placements"):
        return _read_shard(tensor, index)
    if tensor.layout != torch.strided:
        width = tensor.numel() // len(tensor)
        rows = tensor.to_sparse_coo().index_select(0, index // width).to_dense()
        return rows.reshape(len(index), width).gather(1, (index % width)[:, None])[:, 0]
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, index)
    return tensor[_coordinates(index, tensor.shape)]


class SampledWeights:
    """Which of an optimizer's weights are sampled. The choice outlasts unfreezing and a resume."""

    def __init__(self, probe: Probe, plan: SamplePlan, places: list[list[int]]) -> None:
        """A place is a group's position, and a tensor's position in that group."""
        self.probe, self.plan, self.places = probe, plan, places
        self.shapes = [list(tensor.shape) for tensor in probe.tensors]

    @classmethod
    def choose(cls, groups: Groups) -> "SampledWeights":
        probe, plan = probe_groups(groups)
        places = {
            id(tensor): [g, i]
            for g, group in enumerate(groups)
            for i, tensor in enumerate(group["params"])
        }
        return cls(probe, plan, [places[id(tensor)] for tensor in probe.tensors])

    def follow(self, groups: Groups) -> "SampledWeights":
        """Accelerate and FSDP2 swap the tensors in an optimizer's groups."""
        tensors = _find(groups, self.places, self.shapes)
        if tensors is None:
            return self.choose(groups)
        self.probe.tensors = tensors
        return self

    def reading(self, sample: Sequence[Tensor]) -> Reading:
        """See `Reading.sample`. This waits for the device, and for the other shards' ranks."""
        joined = join_shards(torch.stack(list(sample)), self.probe.tensors)
        return self.plan.reading(joined.cpu().numpy())

    def state(self) -> dict[str, Any]:
        return {
            "places": self.places,
            "shapes": self.shapes,
            "positions": [position for position, _ in self.plan.picks],
            "indices": torch.stack([index for _, index in self.plan.picks]),
            "weights_per_sample": self.plan.weights_per_sample.tolist(),
            "network": self.plan.network,
            "roles": self.plan.roles,
        }

    @classmethod
    def from_state(cls, groups: Groups, state: dict[str, Any]) -> "SampledWeights":
        tensors, indices = _find(groups, state["places"], state["shapes"]), state["indices"].cpu()
        if tensors is None:  # another layout, such as another stage of a pipeline
            return cls.choose(groups)
        picks = list(zip(state["positions"], indices, strict=True))
        counts = np.array(state["weights_per_sample"])
        plan = SamplePlan(picks, counts, state["network"], state["roles"])
        return cls(Probe(list(zip(tensors, indices, strict=True))), plan, state["places"])


def _find(groups: Groups, places: list[list[int]], shapes: list[list[int]]) -> list[Tensor] | None:
    if not all(g < len(groups) and i < len(groups[g]["params"]) for g, i in places):
        return None
    tensors = [groups[g]["params"][i] for g, i in places]
    return tensors if [list(tensor.shape) for tensor in tensors] == shapes else None


def _coordinates(index: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """`torch.unravel_index`, without its copy from the host, which a CUDA graph forbids."""
    found = []
    for size in reversed(shape):
        found.append(index % size)
        index = index // size
    return tuple(reversed(found))


def _read_shard(tensor: Any, index: Tensor) -> Tensor:
    """The values at flat indices of the whole tensor, with 0 where another rank holds them."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local = tensor.to_local()
    if not local.numel():
        return local.new_zeros(len(index))
    _, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    held, inside = torch.ones_like(index, dtype=torch.bool), []
    for at, offset, size in zip(
        _coordinates(index, tensor.shape), offsets, local.shape, strict=True
    ):
        held &= (offset <= at) & (at < offset + size)
        inside.append((at - offset).clamp(0, size - 1))
    return torch.where(held, local[tuple(inside)], 0)


def join_shards(sample: Tensor, tensors: Sequence[Any]) -> Tensor:
    """Add up the ranks' parts of a [..., tensors, coordinates] sample. All ranks must call it."""
    layouts = [shards_of(tensor) if hasattr(tensor, "placements") else None for tensor in tensors]
    for shards in dict.fromkeys(filter(None, layouts)):
        rows = [row for row, own in enumerate(layouts) if own == shards]
        sample[..., rows, :] = shards.total(sample[..., rows, :].contiguous())
    return sample


@torch.no_grad()
def find_constraints(optimizer: WhitenedAdamW) -> None:
    """Before a step: which matrices does the loop mask or clamp? This waits for the device.

    Whitening would mix the gradients of the weights that are held into the steps of the rest, and
    the run would settle in the wrong place.
    """
    held = [e for e in optimizer._entries() if e.weight.dim() > 1 and optimizer.state.get(e.weight)]
    if not held:
        return
    pairs = [(entry.weight, optimizer.state[entry.weight]["average"]) for entry in held]
    device, parts = pairs[0][0].device, []
    zeros = torch.zeros(_CHECKED, dtype=torch.float32, device=device)
    for tensor in itertools.chain(*pairs):
        tensor = tensor.to_local() if hasattr(tensor, "placements") else tensor
        flat = (tensor if tensor.is_contiguous() else tensor.movedim(1, -1)).reshape(-1)
        values = flat[:: len(flat) // _CHECKED | 1][:_CHECKED]  # an odd stride meets every column
        parts += [values.to(device), zeros[len(values) :]]
    weights, averages = torch.cat(parts).view(len(held), 2, _CHECKED).unbind(1)
    sizes, pushed = weights.abs(), averages != 0
    stuck = ((sizes == 0) | (sizes == sizes.amax(1, keepdim=True))) & pushed
    counts = torch.stack([stuck, pushed | (sizes > 0)]).sum(2).mT
    found = zip(held, join_shards(counts, [e.weight for e in held]).tolist(), strict=True)
    optimizer._run.constrained = [e.position for e, (n, seen) in found if n > 2 + 0.01 * seen]


@torch.no_grad()
def distances_from_start(optimizer: WhitenedAdamW) -> np.ndarray | None:
    """[matrices, 2]: the root mean squares of all their moves since the start, and of their values.

    Only pretrained matrices have their start kept. This waits for the device.
    """
    found = []
    for chunk in optimizer._layout.chunks if optimizer._layout else ():
        if kept := [e for e in chunk.entries if "start" in optimizer.state[e.weight]]:
            states = [optimizer.state[entry.weight] for entry in kept]
            weights = [local_part(entry.weight) for entry in kept]
            moves = torch._foreach_sub(weights, [local_part(state["start"]) for state in states])
            if "remainder" in states[0]:
                torch._foreach_add_(moves, [local_part(state["remainder"]) for state in states])
            squares = torch.stack(torch._foreach_norm([*moves, *weights])).float().square()
            squares = chunk.shards.total(squares) if chunk.shards else squares
            for entry, move, size in zip(kept, *squares.view(2, -1).tolist(), strict=True):
                # The start's rounding error is at right angles to the move, so its square adds.
                move -= optimizer._run.rounding.get(entry.position, 0.0) ** 2
                found.append(np.sqrt(np.array([max(move, 0.0), size]) / entry.weight.numel()))
    return np.array(found) if found else None


def any_gradient(groups: Groups) -> bool:
    """This waits for the device."""
    gradients = (w.grad for group in groups for w in group["params"] if w.grad is not None)
    for gradient in gradients:
        values = gradient._values() if gradient.is_sparse else gradient
        values = values.to_local() if hasattr(values, "to_local") else values
        if values.numel() and torch.linalg.vector_norm(values, math.inf) != 0:
            return True
    return False
