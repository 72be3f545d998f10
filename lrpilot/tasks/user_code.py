"""Imports `module:function` from the user's folder, even where the trainer has taken the name."""

import contextlib
import importlib
import sys
import sysconfig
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
_imported: set[str] = set()


def load_module(name: str) -> ModuleType:
    """The working folder comes first, for this module and for whatever it imports later.

    For the path of a .py file, its own folder does.
    """
    folder = Path.cwd()
    if name.endswith(".py") or "/" in name:
        folder, name = Path(name).resolve().parent, Path(name).stem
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
    before = set(sys.modules)
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise UserError(
            f"Cannot import {name!r} from {folder}: {type(error).__name__}: {error}. "
            "Run from the folder that holds it, or install it."
        ) from error
    _imported.update({name} | (set(sys.modules) - before))
    return module


def load_function(spec: str) -> Callable[..., Any]:
    name, _, attribute = spec.rpartition(":")
    if not name:
        raise UserError(f"{spec!r} names no function. Write module:function, as in my_file:mine.")
    module = load_module(name)
    function = getattr(module, attribute, None)
    if not callable(function):
        where = getattr(module, "__file__", name)
        raise UserError(f"{where} has no function {attribute!r}. Define it, or correct {spec!r}.")
    return function


def is_local(module: str) -> bool:
    """Whether a module, or the path of one, lies in the working folder."""
    if module.endswith(".py") or "/" in module:
        return Path(module).resolve().is_relative_to(Path.cwd())
    top = module.split(".")[0]
    inside = (f"{top}.py", f"{top}/__init__.py", module.replace(".", "/") + ".py")
    installed = top in sys.stdlib_module_names
    return top.isidentifier() and not installed and any(Path(path).exists() for path in inside)


def is_users_file(path: str) -> bool:
    """Not so for Python's own files, installed packages, and lrpilot's."""
    file, foreign = Path(path), (sysconfig.get_path("stdlib"), Path(__file__).parent.parent)
    if {"site-packages", "dist-packages"} & set(file.parts) or not file.is_absolute():
        return False
    return file.suffix == ".py" and not any(file.is_relative_to(str(home)) for home in foreign)


def users_source() -> list[bytes]:
    """The text of the modules that came with the user's code."""
    paths = {getattr(sys.modules.get(name), "__file__", None) or "" for name in _imported}
    return [Path(path).read_bytes() for path in sorted(filter(is_users_file, paths))]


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
