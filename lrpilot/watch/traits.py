"""What an optimizer's step does: as it declares, or as a twin of it shows on one small matrix."""

import contextlib
import copy
import inspect
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lrpilot.watch.nesting import algorithm_of, innermost

Group = dict[str, Any]

_RATE, _GRADIENT = 1e-2, 3e-3
_STEPS, _MEASURED = 9, 2  # RAdam is plain SGD for its first five steps
_PLAIN = {"weight_decay": 0.0, "foreach": False, "fused": False, "capturable": False}


class Traits(NamedTuple):
    adaptive: bool  # the size of its step is independent of the gradient's
    follows_rate: bool  # it takes the size of its step from the group's rate
    sums_momentum: bool  # its step grows as 1 / (1 - momentum)


def momentum_of(group: Group) -> float:
    return float((group["betas"][0] if "betas" in group else group.get("momentum")) or 0.0)


def set_momentum(group: Group, value: float) -> None:
    if "betas" not in group:
        group["momentum"] = value
    elif torch.is_tensor(group["betas"][0]):
        group["betas"][0].fill_(value)
    else:
        group["betas"] = (value, *group["betas"][1:])


def _on_host(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_on_host, value))
    return value.item() if torch.is_tensor(value) and value.numel() == 1 else copy.copy(value)


def _step_size(
    kind: type, settings: Group, sparse: bool, gradient: float = _GRADIENT, last_rate: float = _RATE
) -> float:
    """Of the last steps under a constant gradient. ASGD heeds a new rate one step late."""
    noise = torch.randn(2, 8, 8, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    weight, pull = nn.Parameter(0.05 * noise[0]), gradient * noise[1].sign()
    named = inspect.signature(kind).parameters
    twin = kind([weight], **{key: settings[key] for key in settings if key in named})
    twin.param_groups[0].update(copy.copy(settings))
    getattr(twin, "train", lambda: None)()
    path = []
    for step in range(_STEPS):
        twin.param_groups[0]["lr"] = last_rate if step >= _STEPS - _MEASURED - 1 else _RATE
        weight.grad = pull.to_sparse(1) if sparse else pull.clone()
        twin.step()
        path.append(weight.detach().clone())
    return float((path[-1] - path[-1 - _MEASURED]).abs().mean()) / _MEASURED


def _measure(kind: type, settings: Group, sparse: bool) -> Traits:
    usual = _step_size(kind, settings, sparse)
    exponent = math.log10(usual / _step_size(kind, settings, sparse, gradient=_GRADIENT / 10))
    adaptive = exponent < 0.65  # SGD has 1, Adadelta 0.8, and Adam with an eps of 1e-3 has 0.5
    slowed = _step_size(kind, settings, sparse, last_rate=_RATE / 10) < 0.9 * usual
    # Prodigy and its kin multiply the rate by an estimate of their own, which starts near 1e-6.
    own_scale = adaptive and usual < 2e-5 * _RATE
    sums = False
    if momentum_of(settings):
        sizes = []
        for momentum in (0.1, 0.55):
            set_momentum(changed := dict(settings), momentum)
            sizes.append(_step_size(kind, changed, sparse))
        sums = sizes[1] > 1.5 * sizes[0]
    return Traits(adaptive, slowed and not own_scale, sums)


def traits_of(optimizer: Optimizer) -> Traits:
    """Its attribute `lrpilot_traits`, or else a guess from its largest group. It is only read."""
    inner = algorithm_of(optimizer)
    for layer in (optimizer, innermost(optimizer), inner):
        if (declared := getattr(layer, "lrpilot_traits", None)) is not None:
            return declared
    group = max(inner.param_groups, key=lambda group: len(group["params"]))
    settings = {key: _on_host(value) for key, value in group.items() if key != "params"}
    settings |= {key: _PLAIN[key] for key in _PLAIN if key in settings} | {"lr": _RATE}
    kinds = type(inner).__mro__
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.compiler.set_stance("force_eager"),  # some compile their step, which takes long
    ):
        warnings.simplefilter("ignore")
        # A class that needs more than its groups' settings is judged by the one that it extends.
        for kind in (kind for kind in kinds if issubclass(kind, Optimizer) and kind != Optimizer):
            for sparse in (False, True):
                with contextlib.suppress(Exception):
                    return _measure(kind, settings, sparse)
    like_sgd = "momentum" in settings and not {"betas", "eps", "ns_steps"} & set(settings)
    return Traits(not like_sgd, True, like_sgd)
