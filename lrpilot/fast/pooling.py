"""Max-pools before the ReLU instead of after it: the same function, on a quarter of the values."""

import copy
from collections import Counter

from torch import fx, nn


def pool_before_relu(module: nn.Module) -> None:
    """Swap, in place, each ReLU layer whose only reader is a MaxPool2d layer."""
    if not any(type(layer) is nn.MaxPool2d for layer in module.modules()):
        return
    twin = copy.deepcopy(module)  # tracing runs `forward`, which may store things
    for relu, pool in _pairs(twin.train()) & _pairs(twin.eval()):
        first, second = module.get_submodule(relu), module.get_submodule(pool)
        module.set_submodule(relu, second)
        module.set_submodule(pool, first)


def _pairs(module: nn.Module) -> set[tuple[str, str]]:
    try:
        nodes = [node for node in fx.Tracer().trace(module).nodes if node.op == "call_module"]
    except Exception:  # control flow that depends on data; such a module stays as it is
        return set()
    calls = Counter(node.target for node in nodes)

    def is_plain(node: fx.Node, kind: type) -> bool:
        if node.op != "call_module" or calls[node.target] > 1:
            return False
        layer = module.get_submodule(str(node.target))
        hooked = layer._forward_hooks or layer._forward_pre_hooks
        return type(layer) is kind and not hooked and not getattr(layer, "return_indices", False)

    return {
        (str(node.target), str(reader.target))
        for node in nodes
        # An in-place ReLU also changes its input, so nothing else may read that.
        if is_plain(node, nn.ReLU) and all(len(n.users) == 1 for n in (node, *node.all_input_nodes))
        for reader in node.users
        if is_plain(reader, nn.MaxPool2d)
    }
