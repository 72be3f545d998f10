"""The order in which a model uses its layers, and which feeds which, seen in one example run."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lrpilot.errors import UserError
from lrpilot.watch.ends import Wiring

_NO_LAYER = frozenset({""})  # behind a table or a `detach`: no raw input, yet no layer's result


class _Origin(NamedTuple):
    is_data: bool = True  # else it is made of weights and constants alone, as `weight.T` is
    behind: frozenset[str] = frozenset()  # the layers that it has come through last
    weights: tuple[str, ...] = ()  # the layers that it is made of, which have yet to meet data


class _Tracer(TorchDispatchMode):
    def __init__(self, model: nn.Module, layers: Mapping[int, str]) -> None:
        super().__init__()
        self.wiring, self.origins = Wiring([], set(), set()), WeakIdKeyDictionary()
        # Once it has run, TorchScript detaches the inputs of the graphs that it has optimised.
        self.scripted = any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
        for tensor in (*model.parameters(), *model.buffers()):
            own = (layers[id(tensor)],) if id(tensor) in layers else ()
            self.origins[tensor] = _Origin(is_data=False, weights=own)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch._C._current_autograd_node() is not None:  # a backward pass within `forward`
            return result
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        origin = self._joined(func.name(), [self.origins.get(each, _Origin()) for each in given])
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if func._schema.is_mutable:  # as in `out[:, 0] = layer(x)`
            made += [tensor._base for tensor in made if tensor._base is not None]
        self.origins.update((tensor, origin) for tensor in made)
        return result

    def _joined(self, operation: str, origins: list[_Origin]) -> _Origin:
        is_data = any(origin.is_data for origin in origins)
        detaches = is_data and operation == "aten::detach" and not self.scripted
        if "embedding" in operation or detaches:
            return _Origin(is_data, _NO_LAYER)
        behind = frozenset().union(*(origin.behind for origin in origins))
        weights = tuple(dict.fromkeys(layer for origin in origins for layer in origin.weights))
        if not is_data:
            return _Origin(False, behind, weights)
        order, inputs, heads = self.wiring
        for layer in weights:
            if layer not in order:
                order.append(layer)
                inputs.update(() if behind else [layer])
            heads.difference_update(behind)
            heads.add(layer)
            behind = frozenset({layer})
        return _Origin(True, behind)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """The run works on copies, but for frozen weights, which may fill most of the memory."""
    tensors = [*(p for p in model.parameters() if p.requires_grad), *model.buffers()]
    values = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in tensors]
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for tensor, data, _ in values:
            tensor.data, tensor.grad = data.clone(), None
        for now, before in attributes:
            now |= {k: copy.copy(v) for k, v in before.items() if type(v) in (dict, list, set)}
        with torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for tensor, data, grad in values:
            tensor.data, tensor.grad = data, grad
        for now, before in attributes:
            now.clear()
            now |= before
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _calls(model: nn.Module, example: Any) -> dict[str, Callable[[], Any]]:
    """The ways in which a batch may be meant, since it often holds the labels too."""
    if callable(example) and not isinstance(example, Mapping) and not hasattr(example, "to"):
        return {"example(model)": lambda: example(model)}
    device = next(model.parameters()).device
    batch = dict(example) if isinstance(example, Mapping) else example
    batch = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), batch)
    calls: dict[str, Callable[[], Any]] = {}
    if isinstance(batch, dict):
        known = batch.keys() & inspect.signature(model.forward).parameters
        calls["model(**example)"] = lambda: model(**batch)
        if known and known != batch.keys():
            calls[f"model({', '.join(sorted(known))})"] = lambda: model(
                **{key: batch[key] for key in known}
            )
    elif isinstance(batch, tuple | list):
        calls["model(*example)"] = lambda: model(*batch)
        calls["model(*example[:-1])"] = lambda: model(*batch[:-1])
        calls["model(example[0])"] = lambda: model(batch[0])
    return calls | {"model(example)": lambda: model(batch)}


def observed_wiring(model: nn.Module, example: Any, layers: Mapping[int, str]) -> Wiring:
    """`layers` gives the layer of each matrix, by the tensor's id. Those not run are left out."""
    if any(
        hasattr(module, "reshard") or "FullySharded" in str(type(module))
        for module in model.modules()
    ):
        raise UserError(
            "An example cannot be run on a sharded model. Before sharding it, keep "
            "`param_groups(model, example=batch).roles`, and afterwards pass that as roles=."
        )
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or (
        "_orig_mod" in model._modules
    ):
        (model,) = model.children()  # the other ranks may not be running an example
    failures: dict[str, Exception] = {}
    for text, call in _calls(model, example).items():
        try:
            with _leaving_no_trace(model), _Tracer(model, layers) as tracer:
                call()
            return tracer.wiring
        except Exception as error:
            failures[text] = error
    lines = "".join(f"\n  {text}: {type(e).__name__}: {e}" for text, e in failures.items())
    raise UserError(
        f"The model does not run on the example.{lines}\nPass a batch that it takes, or a function "
        "that runs it, such as example=lambda model: model(x, mask=mask)."
    ) from next(iter(failures.values()))
