"""The layers at a model's ends, where there are several and no example shows them.

The first and the last layer are known from the order. Any other needs both a name or a place that
suggests it, and sizes that agree.
"""

import re
from typing import NamedTuple

from torch import nn

_HEAD = re.compile(
    r"head|classifier|predict(or|ions)|logits|(?<![a-z])actor|critic|^aux|^cls$|^lm_", re.IGNORECASE
)
_MIXES = re.compile(
    r"att(n|en|\b|_)|sa_head|\d\.value$|gat(e|ing)|pool|rout|\.score", re.IGNORECASE
)
_TOWER_TOP = re.compile(r"\.(text|visual|vision|image|audio)[._]proj(ection)?$")
_STEM = re.compile(r"conv_in|patch_?emb|x_embed")
_TIME = re.compile(r"^\D*(time(step)?_?(emb|mlp)|\.t_embed)")  # not a numbered block's own


class Wiring(NamedTuple):
    order: list[str]
    inputs: set[str]  # the layers that read raw input
    heads: set[str]  # those whose result no other layer reads


def _sizes(layer: nn.Module) -> tuple[int | None, int | None]:
    """Of its input and its output."""
    for unit in ("features", "channels"):
        if hasattr(layer, f"in_{unit}"):
            return getattr(layer, f"in_{unit}"), getattr(layer, f"out_{unit}", None)
    return None, None


def _branch(name: str, modules: dict[str, nn.Module]) -> str | None:
    """The innermost part that is named as a head, or is listed in one. None within a trunk."""
    branch, path = None, ""
    for key in name.split(".")[1:]:
        listed = isinstance(modules.get(path), nn.ModuleList | nn.ModuleDict)
        path += f".{key}"
        if _HEAD.search(key) or (branch and listed):
            branch = path
        elif key.isdigit() and not branch:
            return None
    return branch


def likely_heads(layers: list[str], modules: dict[str, nn.Module]) -> set[str]:
    """`layers` are in the order of use. Names begin with a dot."""
    heads = set(layers[-1:])
    if any(map(_TOWER_TOP.search, heads)):  # the towers meet only in the loss, as CLIP's do
        heads.update(filter(_TOWER_TOP.search, layers))
    sizes = {name: _sizes(modules[name]) if name in modules else (None, None) for name in layers}
    read_later = set()
    for name, following in zip(layers[-2::-1], layers[::-1], strict=False):
        (reads, writes), (next_reads, next_writes) = sizes[name], sizes[following]
        read_later.add(next_reads)
        if writes is None or writes in read_later or _MIXES.search(name):
            continue
        branch, parent = _branch(name, modules), name.rpartition(".")[0]
        ends_branch = branch and not f"{following}.".startswith(f"{branch}.")
        beside_head = (
            following in heads
            and following.rpartition(".")[0] == parent
            and not isinstance(modules[parent], nn.Sequential)
            and writes < (reads or 0) == next_reads != next_writes
        )
        if (ends_branch and next_reads and name != layers[0]) or beside_head:
            heads.add(name)
    return heads


def likely_stems(layers: list[str], modules: dict[str, nn.Module]) -> set[str]:
    """The first layer for the pictures and for the time step, whichever `forward` begins with."""
    stems = [name for name in layers if _TIME.search(name)][:1]
    for name in layers:
        if isinstance(conv := modules.get(name), nn.Conv1d | nn.Conv2d | nn.Conv3d):
            pixels = conv.in_channels <= 4 and not isinstance(conv, nn.Conv1d)
            return {*stems, name} if pixels or _STEM.search(name) else {*stems}
    return {*stems}
