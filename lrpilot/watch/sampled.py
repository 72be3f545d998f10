"""Which of an optimizer's weights are sampled. The choice outlasts unfreezing and a resume."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrpilot.watch.probe import Probe, SamplePlan, probe_groups

Groups = Sequence[dict[str, Any]]


class SampledWeights:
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
