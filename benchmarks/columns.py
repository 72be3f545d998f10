"""The methods of the suite. Each takes a task, a fresh model and its settings, as compare's do."""

import dataclasses
from collections.abc import Callable

from torch import nn

from benchmarks import code_keys
from lrpilot.commands.compare import methods


@dataclasses.dataclass(frozen=True)
class Column:
    title: str
    build: Callable
    code: tuple[str, ...] = ()  # of the package, where a controller runs
    validations: int = 0  # in a run
    roles: bool = True
    axes: tuple[str, ...] = ()  # the settings that are swept
    stops_early: bool = False


def _schedule_free(task, model):
    return methods.schedule_free(task, model, 2.5e-3 if task.traits.adaptive else 1.0)


def _embeddings_apart(task, model, rate, factor):
    optimizer = methods.own_optimizer(task, model, rate)
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for group in list(optimizer.param_groups):
        if apart := [p for p in group["params"] if id(p) in tables]:
            group["params"] = [p for p in group["params"] if id(p) not in tables]
            optimizer.add_param_group(group | {"params": apart, "lr": rate * factor})
    return methods.on_linear_schedule(task, optimizer)


def _with_decay(task, model, rate, decay):
    """Decoupled, as AdamW's is, whatever the recipe's optimizer."""
    method = methods.linear(task, model, rate)

    def shrink(loss):
        for group in method.optimizer.param_groups:
            for p in group["params"]:
                p.data.mul_(1 - min(1, group["lr"] * decay))

    return dataclasses.replace(method, before_step=shrink)


_PILOT_LR = {"build": methods.pilot_lr, "code": code_keys.SCHEDULER}
COLUMNS = {
    "roles": Column("`PilotLR`, roles", **_PILOT_LR),
    "plain": Column("`PilotLR`, plain", **_PILOT_LR, roles=False),
    "validated": Column("`PilotLR`, validated", **_PILOT_LR, validations=8),
    "replay": Column("Replay", methods.replay, code_keys.SCHEDULER),
    "default": Column("Default", methods.default),
    "prodigy": Column("Prodigy", methods.prodigy),
    "schedule-free": Column("Schedule-Free", _schedule_free),
}
SWEEPS = {
    "linear": Column("the recipe's optimizer", methods.linear, axes=("rate",)),
    "embeddings": Column(
        "a second rate for embeddings", _embeddings_apart, axes=("rate", "factor")
    ),
    "decay": Column(
        "rate and weight decay, stopped early",
        _with_decay,
        validations=8,
        axes=("rate", "decay"),
        stops_early=True,
    ),
}
