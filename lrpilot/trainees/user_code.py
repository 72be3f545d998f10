"""Imports `module:function` from the user's folder, even where the trainer has taken the name."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from lrpilot.errors import UserError

TRAINER_MODULES = (
    "main",
    "train",
    "test",
    "model",
    "environment",
    "player_util",
    "shared_optim",
    "utils",
)


def load_module(name: str) -> ModuleType:
    """The working folder comes first, for this module and for whatever it imports later."""
    folder = Path.cwd()
    if sys.path[0] != str(folder):
        sys.path.insert(0, str(folder))
    # A user's `utils/` without an __init__.py would lose to the installed trainer's utils.py.
    installed = Path(__file__).parent.parent / "_trainer"
    sys.path[:] = [entry for entry in sys.path if Path(entry) != installed]
    for taken in TRAINER_MODULES:
        home = Path(getattr(sys.modules.get(taken), "__file__", None) or folder).parent
        is_trainer = home != folder and (home / "player_util.py").exists()
        if is_trainer and ((folder / f"{taken}.py").exists() or (folder / taken).is_dir()):
            del sys.modules[taken]
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise UserError(
            f"Cannot import {name!r} from {folder}: {type(error).__name__}: {error}. "
            "Run from the folder that holds it, or install it."
        ) from error


def load_function(spec: str) -> Callable[..., Any]:
    name, _, attribute = spec.partition(":")
    module = load_module(name)
    function = getattr(module, attribute, None)
    if not callable(function):
        where = getattr(module, "__file__", name)
        raise UserError(f"{where} has no function {attribute!r}. Define it, or correct {spec!r}.")
    return function


@contextlib.contextmanager
def trainer_modules_kept() -> Iterator[None]:
    """Undo `load_module` afterwards, in a process that must still pickle the trainer's names."""
    path = list(sys.path)
    modules = {name: sys.modules[name] for name in TRAINER_MODULES if name in sys.modules}
    try:
        yield
    finally:
        sys.path[:] = path
        sys.modules.update(modules)
