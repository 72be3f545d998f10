"""The order in which a model uses its parts, read from the bytecode of its `forward` methods.

Nothing is run, so it needs no example input, has no side effects and copes with control flow.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import Tensor, nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # a constant may be a ModuleDict's key
_ONLY_ASKS = ("dtype", "device", "shape", "size", "in_features", "out_features", "training")


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (value or 0 for value in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


@functools.cache
def _mentions(code: CodeType) -> tuple[str, ...]:
    """Names, each timed by the call that holds it: `head(body(x))` loads `head` first."""
    instructions, timed = list(dis.get_instructions(code)), []
    calls = [(i, *_span(call)) for i, call in enumerate(instructions) if call.opname[:4] == "CALL"]
    for i, load in enumerate(instructions):
        chain = [after.argval for after in instructions[i + 1 : i + 3] if after.opname in _LOADS]
        if load.opname not in _LOADS or (chain and chain[-1] in _ONLY_ASKS):
            continue
        start, end = _span(load)
        time = next((j for j, first, last in calls if j > i and first <= start <= end <= last), i)
        names = _mentions(load.argval) if isinstance(load.argval, CodeType) else [load.argval]
        timed += [(time, name) for name in names if isinstance(name, str)]
    return tuple(name for _, name in sorted(timed, key=lambda pair: pair[0]))


def _used_names(kind: type, method: str, seen: set[str]) -> Iterator[str]:
    """What a method mentions, with the model's other methods written out in place."""
    seen.add(method)
    function = inspect.getattr_static(kind, method, None)
    if inspect.isfunction(function) and not (method != "forward" and hasattr(nn.Module, method)):
        code = getattr(inspect.unwrap(function), "__code__", None)
        for name in _mentions(code) if code else ():
            yield name
            if name not in seen:
                yield from _used_names(kind, name, seen)


def is_called(module: nn.Module, part: nn.Module) -> bool:
    """Whether the module's `forward` mentions this child."""
    used = set(_used_names(type(module), "forward", set()))
    return any(child is part and name in used for name, child in module.named_children())


def parameters_in_use_order(
    module: nn.Module, prefix: str = "", outer: Sequence[str] = ()
) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """The full name, the owner and the tensor of each use. A tied one comes once for each owner."""
    own = [*module._parameters.items(), *module._modules.items()]  # no dicts in TorchScript
    parts = {key: part for key, part in own if part is not None}
    plain = isinstance(module, nn.Sequential) or not module._modules
    used = [] if plain else list(_used_names(type(module), "forward", set()))
    used = list(outer) if isinstance(module, nn.ModuleDict | nn.ParameterDict) else used
    # A part that is never mentioned stays behind the one that is listed before it.
    time, times = -1, {}
    for key in parts:
        time = times[key] = used.index(key) if key in used else time
    for key in sorted(parts, key=times.__getitem__):
        if isinstance(part := parts[key], nn.Module):
            yield from parameters_in_use_order(part, f"{prefix}{key}.", used)
        else:
            yield prefix + key, module, part
    # An embedding that is multiplied with at the end, as in `x @ self.words.weight.T`.
    closing = set(itertools.pairwise(used[max(times.values(), default=-1) + 1 :]))
    for name, table in module.named_modules() if "weight" in used else ():
        key = name.rpartition(".")[2]
        read_again = (key, "weight") in closing and used.count(key) > 1
        if isinstance(table, nn.Embedding) and read_again and "prompt" not in name:
            yield f"{prefix}{name}.again.weight", module, table.weight
