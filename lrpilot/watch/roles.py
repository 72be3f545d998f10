"""Sorts a model's weights by the job that they do, so that each job can have its own rate."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lrpilot.control.controls import ROLES, VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.watch.call_order import parameters_in_use_order

_TABLE = re.compile("pos|emb|token|cls", re.IGNORECASE)  # for a bare nn.Parameter
_BIAS = re.compile("bias|beta|shift|^b$")
# What adapters and reparametrisations put between a layer and its tensors.
_INSIDE_A_LAYER = re.compile(
    r"\.(base_layer|lora_\w+|original_module|modules_to_save|parametrizations)\..*|\.[^.]*$"
)


def _kind(name: str, owner: nn.Module, tensor: Tensor) -> str:
    attribute = name.rpartition(".")[2]
    bare = not type(owner).__module__.startswith("torch.nn") and "weight" not in attribute
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or "lora_embedding" in name:
        return "input"
    if tensor.dim() > 1 and bare and _TABLE.search(attribute):
        return "input"
    is_norm = "Norm" in type(owner).__name__ and not owner._modules
    if tensor.dim() < 2 or is_norm or (bare and max(tensor.shape) == tensor.numel()):
        return "bias" if _BIAS.search(attribute) else "gain"
    return "matrix"


def roles_by_name(model: nn.Module) -> dict[str, str]:
    """For each weight that learns, role by role and within a role in the order of use."""
    if not isinstance(model, nn.Module):
        raise UserError(f"param_groups takes the model itself, not a {type(model).__name__}.")
    uses = list(parameters_in_use_order(model))
    if any(isinstance(tensor, nn.UninitializedParameter) for *_, tensor in uses):
        raise UserError("The model has lazy modules. Run one batch through it first.")
    kinds = {name: _kind(name, owner, tensor) for name, owner, tensor in uses}
    # Frozen layers count for depth: an adapter or a thawed block keeps its place in the model.
    layer_of = {name: _INSIDE_A_LAYER.sub("", f".{name}") or name for name in kinds}
    layers = list(dict.fromkeys(layer_of[name] for name in kinds if kinds[name] == "matrix"))
    opens_with_table = next((k for k in kinds.values() if k not in VECTOR_ROLES), "") == "input"
    patches = any(
        type(owner) is nn.Conv2d and layer_of[name] in layers[:1] for name, owner, _ in uses
    )
    first = 0 if opens_with_table and not patches else 1
    hidden = layers[first:-1]
    depths = dict.fromkeys(layers[:first], "input") | dict.fromkeys(layers[-1:], "output")
    for i, layer in enumerate(hidden):
        depths[layer] = ROLES[1 + int(3 * (i + 0.5) / len(hidden))]

    names = {id(tensor): name for name, tensor in model.named_parameters()}
    roles = {  # of a tied tensor's uses the last counts, so a tied output layer is the output
        names[id(tensor)]: depths[layer_of[name]] if kinds[name] == "matrix" else kinds[name]
        for name, _, tensor in uses
        if tensor.requires_grad
    }
    return dict(sorted(roles.items(), key=lambda item: ROLES.index(item[1])))


def grouped(tensors: Iterable[tuple[Tensor, str]]) -> list[dict[str, Any]]:
    groups: dict[str, list[Tensor]] = {role: [] for role in ROLES}
    for tensor, role in tensors:
        groups[role].append(tensor)
    return [{"params": params, "role": role} for role, params in groups.items() if params]


def param_groups(model: nn.Module, *, decay_gains_and_biases: bool = True) -> list[dict[str, Any]]:
    """The weights that learn, as ordinary optimizer groups that each have a "role".

    The roles are input (the first layer, and embeddings), early, middle and late (the other
    matrices, by depth), output, gain and bias. `decay_gains_and_biases=False` gives the last two
    a weight decay of 0.
    """
    roles, tensors = roles_by_name(model), dict(model.named_parameters())
    groups = grouped((tensors[name], role) for name, role in roles.items())
    if not groups:
        raise UserError("The model has no weights that require a gradient. Unfreeze some.")
    for group in groups:
        if group["role"] in VECTOR_ROLES and not decay_gains_and_biases:
            group["weight_decay"] = 0.0
    return groups
