"""Keeps released names working after they have moved. New code has no use for this module."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

MODULES = {
    "lrpilot.envs.bank": "lrpilot.envs.batch",
    "lrpilot.envs.tasks": "lrpilot.tasks.making",
    "lrpilot.run.link": "lrpilot.run.progress",
    "lrpilot.trainees.task": "lrpilot.tasks.tensors",
    **{
        f"lrpilot.trainees.{name}": f"lrpilot.tasks.{name}"
        for name in ("architectures", "examples", "user_code")
    },
    **{
        f"lrpilot.family.{name}": f"lrpilot.tasks.family.{name}"
        for name in ("designs", "draw", "networks", "problems")
    },
}
NAMES = {
    "lrpilot.control.rules.default_range": "lrpilot.control.formulations.default_range",
    "lrpilot.control.rules.make_rule": "lrpilot.control.formulations.make_rule",
    "lrpilot.control.rules.rule_from_state": "lrpilot.control.stored.rule_from_state",
    "lrpilot.envs.bank.Bank": "lrpilot.envs.batch.EpisodeBatch",
    "lrpilot.family.draw_task": "lrpilot.tasks.family.draw.draw_task",
    "lrpilot.family.networks.add_bulk": "lrpilot.tasks.family.networks.add_cancelled_noise",
    "lrpilot.run.link.Board": "lrpilot.run.progress.SharedProgress",
    "lrpilot.run.link.Link": "lrpilot.run.progress.Reporter",
    "lrpilot.trainees.task.PrivateRandomness": "lrpilot.tasks.randomness.PrivateRandomness",
    "lrpilot.trainees.task.Task": "lrpilot.tasks.tensors.TensorTask",
}


def moved_from(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for the names that have left it."""

    def find(name: str) -> Any:
        if new := NAMES.get(f"{module}.{name}"):
            home, _, name = new.rpartition(".")
        elif not (home := MODULES.get(module, "")):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(home), name)

    return find


def formerly(**new_names: str) -> Callable[[T], T]:
    """Decorates a class, whose old attributes and keywords then stand for the new ones."""

    def alias(new: str) -> property:
        return property(lambda self: getattr(self, new), lambda self, to: setattr(self, new, to))

    def decorate(kind: Any) -> Any:
        init = kind.__init__

        @functools.wraps(init)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **{new_names.get(key, key): kwargs[key] for key in kwargs})

        kind.__init__, kind.former_names = __init__, new_names
        for old, new in new_names.items():
            setattr(kind, old, alias(new))
        return kind

    return decorate


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return moved_from(self.__name__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(importlib.import_module(MODULES[self.__name__]), name, value)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        return importlib.machinery.ModuleSpec(name, self) if name in MODULES else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_Importer())
