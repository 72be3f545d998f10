"""Sorts a model's weights by the job that they do, so that each job can have its own rate."""

import difflib
import fnmatch
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lrpilot.control.controls import ROLES, VECTOR_ROLES
from lrpilot.errors import UserError, refuse
from lrpilot.watch.call_order import is_called, parameters_in_use_order
from lrpilot.watch.ends import Wiring, likely_heads, likely_stems

_TABLE = re.compile("pos|emb|token|cls|prompt|prefix", re.IGNORECASE)  # for a bare nn.Parameter
_BIAS = re.compile("bias|beta|shift|^b$")
_BIAS_TABLE = re.compile(r"(attention|attn|pos|position)_bias\.weight$")  # an nn.Embedding in T5
# What adapters and reparametrisations put between a layer and its tensors.
_INSIDE_A_LAYER = re.compile(
    r"\.(base_layer|(lora|hada|lokr)_\w+|original_module|modules_to_save|parametrizations)\..*"
    r"|\.[^.]*$"
)
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
_NAMES_SHOWN = 8


def _kind(name: str, owner: nn.Module, tensor: Tensor) -> str:
    """One of gain, bias, table, matrix, and input for a matrix that only makes a prompt."""
    *_, holder, attribute = f".{name}".split(".")
    listed = isinstance(owner, nn.ParameterDict | nn.ParameterList)
    if isinstance(owner, nn.utils.parametrize.ParametrizationList):
        is_magnitude = attribute == "original0" and "WeightNorm" in type(owner[0]).__name__
        attribute = "weight_g" if is_magnitude else holder
    elif listed:
        attribute = f"{holder}_{attribute}"
    own = listed or not type(owner).__module__.startswith("torch.nn")
    bare = own and "weight" not in attribute
    if {"bias", "biases"} & set(attribute.split("_")) and "weight" not in attribute:
        return "gain" if attribute.endswith("_g") else "bias"
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and attribute != "weight_g":
        return "bias" if _BIAS_TABLE.search(name) else "table"
    if "lora_embedding" in name or (tensor.dim() > 1 and bare and _TABLE.search(attribute)):
        return "table"
    is_norm = "Norm" in type(owner).__name__ and not owner._modules
    is_magnitude = attribute.startswith("weight") and attribute.endswith("_g")
    if (
        tensor.dim() < 2
        or is_norm
        or is_magnitude
        or (bare and max(tensor.shape) == tensor.numel())
    ):
        return "bias" if _BIAS.search(attribute) else "gain"
    return "input" if "prompt_encoder." in name else "matrix"


def embedding_tables(model: nn.Module) -> set[str]:
    """The weights whose rows are looked up or added, with those tied to an output layer."""
    tables = {id(use[2]) for use in parameters_in_use_order(model) if _kind(*use) == "table"}
    return {name for name, tensor in model.named_parameters() if id(tensor) in tables}


def _read_wiring(model: nn.Module, layers: list[str], opens_with_table: bool) -> Wiring:
    modules = {f".{name}".rstrip("."): m for name, m in model.named_modules(remove_duplicate=False)}
    patches = any(type(modules.get(layer)) is nn.Conv2d for layer in layers[:1])
    first = [] if opens_with_table and not patches else layers[:1]
    return Wiring(layers, {*first, *likely_stems(layers, modules)}, likely_heads(layers, modules))


def _corrected(read: Wiring, seen: Wiring) -> Wiring:
    """A layer that the example did not run stays what it was, behind the one it was behind."""
    time, times = -1, {}
    for layer in read.order:
        time = times[layer] = seen.order.index(layer) if layer in seen.order else time
    return Wiring(
        sorted(read.order, key=times.__getitem__),
        seen.inputs | read.inputs.difference(seen.order),
        seen.heads | read.heads.difference(seen.order),
    )


def _found_roles(model: nn.Module, example: Any, idle: set[int]) -> dict[int, str]:
    """By the tensor's id. Frozen layers count: an adapter or a thawed block keeps its depth."""
    uses = [use for use in parameters_in_use_order(model) if id(use[2]) not in idle]
    if any(isinstance(tensor, nn.UninitializedParameter) for *_, tensor in uses):
        raise UserError("The model has lazy modules. Run one batch through it first.")
    kinds = {name: _kind(name, owner, tensor) for name, owner, tensor in uses}
    layer_of = {name: _INSIDE_A_LAYER.sub("", f".{name}") or f".{name}" for name in kinds}
    layers = list(dict.fromkeys(layer_of[name] for name in kinds if kinds[name] == "matrix"))
    opening = next((kind for kind in kinds.values() if kind not in VECTOR_ROLES), "")
    wiring = _read_wiring(model, layers, opens_with_table=opening != "matrix")
    # Of a tied tensor's uses the last as a matrix counts, so a tied output layer is the output.
    places = {id(tensor): name for name, _, tensor in uses if kinds[name] == "table"}
    places |= {id(tensor): layer_of[name] for name, _, tensor in uses if kinds[name] == "matrix"}
    if example is not None and places:
        from lrpilot.watch.example_run import observed_wiring  # it needs private parts of PyTorch

        wiring = _corrected(wiring, observed_wiring(model, example, places))

    hidden = [layer for layer in wiring.order if layer not in wiring.inputs | wiring.heads]
    depths = {layer: ROLES[1 + int(3 * (i + 0.5) / len(hidden))] for i, layer in enumerate(hidden)}
    depths |= dict.fromkeys(wiring.heads, "output")
    return {
        id(tensor): depths.get(places[id(tensor)], "input") if id(tensor) in places else kinds[name]
        for name, _, tensor in uses
    }


def matched(model: nn.Module, option: str, patterns: Any, example: str) -> dict[int, Any]:
    """For an option that maps names of weights or modules to values: those, by the tensor's id."""
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise UserError(f"{option} is {patterns!r}; it must be a dict such as {example}.")
    tensors = dict(model.named_parameters(remove_duplicate=False))
    names = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()} | tensors
    chosen, problems = dict[int, Any](), []
    for pattern, value in patterns.items():
        matches = fnmatch.filter(names, pattern) or fnmatch.filter(names, f"{pattern}.*")
        chosen |= {id(names[name]): value for name in matches}
        if option == "roles" and value not in ROLES:
            problems.append(f"roles gives {pattern!r} the role {value!r}. Use {', '.join(ROLES)}.")
        if not matches:
            nearest = ", ".join(difflib.get_close_matches(pattern, tensors, cutoff=0))
            problems.append(
                f"The pattern {pattern!r} in {option} matches no weight. Use a name from "
                f"model.named_parameters(), with * for any text. The nearest are {nearest}."
            )
    refuse(problems)
    return chosen


def idle_networks(model: nn.Module) -> set[int]:
    """The weights of frozen networks that are held beside the one that learns, as a teacher is."""
    trained = [part for part in model.children() if any(w.requires_grad for w in part.parameters())]
    if not trained or isinstance(model, nn.Sequential):
        return set()
    frozen = [part for part in model.children() if part not in trained]
    # A frozen backbone is part of the same network, and a teacher is a second one.
    kinds = {type(part) for part in trained}
    idle = [part for part in frozen if type(part) in kinds or not is_called(model, part)]
    whole = [part for part in idle if sum(w.dim() > 1 for w in part.parameters()) > 1]
    inner = idle_networks(trained[0]) if len(trained) == 1 else set()
    return inner | {id(w) for part in whole for w in part.parameters()}


def roles_by_name(
    model: nn.Module,
    example: Any = None,
    roles: Mapping[str, str] | None = None,
    frozen: bool = False,
    apart: bool = False,
) -> dict[str, str]:
    """For each weight that learns, or is `frozen`, role by role. See `param_groups`.

    With `apart`, a frozen network beside the one that learns does not count for depth.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"param_groups takes the model itself, not a {type(model).__name__}.")
    chosen = {} if roles is None else matched(model, "roles", roles, '{"heads.*": "output"}')
    names = {
        id(tensor): name
        for name, tensor in model.named_parameters()
        if tensor.requires_grad or (frozen and tensor.is_floating_point())
    }
    found = _found_roles(model, example, set())
    if apart and (idle := idle_networks(model)):
        found |= _found_roles(model, example, idle)
    found |= chosen
    pairs = [(names[key], role) for key, role in found.items() if key in names]
    return dict(sorted(pairs, key=lambda pair: ROLES.index(pair[1])))


def grouped(tensors: Iterable[tuple[Tensor, str]]) -> list[dict[str, Any]]:
    groups: dict[str, list[Tensor]] = {role: [] for role in ROLES}
    for tensor, role in tensors:
        groups[role].append(tensor)
    return [{"params": params, "role": role} for role, params in groups.items() if params]


class ParamGroups(list[dict[str, Any]]):
    """A list of optimizer groups that prints as a table. `roles` has each weight's, by name."""

    roles: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"{'role':6} {'tensors':>8} {'weights':>14}  names"]
        for group in self:
            role, tensors = group.get("role", "none"), group["params"]
            names = [name for name, own in self.roles.items() if own == role]
            if len(names) > _NAMES_SHOWN and role not in ("input", "output"):
                names[2:-2] = ["..."]
            start = f"{role:6} {len(tensors):8} {sum(map(Tensor.numel, tensors)):14,}  "
            rows = textwrap.wrap(", ".join(names), 100 - len(start), break_long_words=False)
            lines.append(start + f"\n{' ' * len(start)}".join(rows))
        return "\n".join(lines)


def param_groups(
    model: nn.Module,
    *,
    example: Any = None,
    roles: Mapping[str, str] | None = None,
    decay_gains_and_biases: bool = True,
) -> ParamGroups:
    """The weights that learn, as ordinary optimizer groups that each have a "role".

    The roles are input (first layers and embeddings), early, middle and late (the other matrices,
    by depth), output (every head), gain and bias. Print the result to see them.

    Args:
        example: a batch, or a function that runs the model it is given. One run then shows the
            order of the layers, which is otherwise read from `forward`. It changes nothing in the
            model or in the random state.
        roles: overrules the weights that match, as in `{"heads.*.weight": "output"}`. A pattern is
            a weight's or a module's name, with * for any text. The last match counts.
        decay_gains_and_biases: False gives those two roles a weight decay of 0.
    """
    found, tensors = roles_by_name(model, example, roles), dict(model.named_parameters())
    if not found:
        raise UserError("The model has no weights that require a gradient. Unfreeze some.")
    groups = ParamGroups(grouped((tensors[name], role) for name, role in found.items()))
    groups.roles = found
    for group in groups:
        if group["role"] in VECTOR_ROLES and not decay_gains_and_biases:
            group["weight_decay"] = 0.0
    return groups
