"""Imports the user's `module:function`, even where its name is taken."""

import argparse
import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from lrpilot.errors import UserError
from lrpilot.tasks.blame import blamed_on, is_users_file, place_of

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
_INSTALLED_TRAINER = Path(__file__).parent.parent / "_trainer"
_imported: set[str] = set()


class _ReadsFlags(SystemExit):
    pass


@contextlib.contextmanager
def running_users_code(what: str) -> Iterator[None]:
    """For code that may have been written as a script, and so reads our flags or exits."""
    before = set(sys.modules)
    refusal = mock.patch.object(argparse.ArgumentParser, "error", side_effect=_ReadsFlags)
    with refusal, blamed_on(what):
        try:
            yield
        except SystemExit as stop:
            deed, cure = "exits", 'Move that under `if __name__ == "__main__":`'
            if isinstance(stop, _ReadsFlags):
                deed, cure = "reads lrpilot's command line", f"{cure}, or write parse_args([])"
            raise UserError(f"it {deed}{place_of(stop)}. {cure}.") from stop
    _imported.update(set(sys.modules) - before)


def _home(module: Any) -> Path | None:
    """The folder that a top-level module was found in."""
    spec = getattr(module, "__spec__", None)
    if spec is not None and spec.has_location:
        return Path(spec.origin).parents[spec.submodule_search_locations is not None]
    places = list(getattr(spec, "submodule_search_locations", None) or ())
    return Path(places[0]).parent if places else None


def _put_first(folder: Path) -> None:
    """The folder's modules replace their namesakes of the trainer, or from another folder.

    A library that is in use keeps its name, also in the processes that inherit `sys.path`.
    """
    libraries = []
    for name in {path.stem for path in folder.glob("[!_]*")} & set(sys.modules):
        is_code = (folder / f"{name}.py").exists() or any((folder / name).glob("*.py"))
        if not is_code or (home := _home(sys.modules[name])) in (None, folder):
            continue
        if name != "lrpilot" and (home == _INSTALLED_TRAINER or is_users_file(f"{home}/{name}.py")):
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]
        elif (folder / f"{name}.py").exists():
            libraries.append(str(home))
    rest = [entry for entry in sys.path if Path(entry) != _INSTALLED_TRAINER]
    sys.path[:] = dict.fromkeys([*libraries, str(folder), *rest])
    importlib.invalidate_caches()
    # Without an __init__.py, a user's `utils/` would lose to a utils.py anywhere on the path.
    for path in (folder / name for name in TRAINER_MODULES):
        has_source = path.with_suffix(".py").exists() or (path / "__init__.py").exists()
        if any(path.glob("*.py")) and not has_source:
            _import_path(path, None)


def _packages_of(file: Path) -> list[Path]:
    """The folders that its relative imports reach or that are packages, outermost first."""
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    while depth and (file.parents[depth] / "__init__.py").exists():
        depth += 1
    return list(reversed(file.parents[:depth]))


def _import_path(path: Path, package: ModuleType | None) -> ModuleType:
    """A file or a folder, under its own name unless that stands for something else."""
    name = path.name.removesuffix(".py").replace(".", "_")
    if package is not None:
        name = f"{package.__name__}.{name}"
    elif name in sys.modules and _home(sys.modules[name]) != path.parent:
        name += f"_{zlib.crc32(bytes(path)):x}"
    elif name in sys.stdlib_module_names:
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    source = path / "__init__.py" if path.is_dir() else path
    spec: Any = importlib.util.spec_from_file_location(name, source)
    if not source.exists():
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations.append(str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_file(file: Path) -> ModuleType:
    packages, module = _packages_of(file), None
    for folder in (Path.cwd(), *(package.parent for package in packages[:1]), file.parent):
        _put_first(folder)
    for path in (*packages, file):
        module = _import_path(path, module)
    assert module is not None
    return module


def load_module(name: str) -> ModuleType:
    """A module's name, which the working folder is searched for first, or the path of a file."""
    if name.endswith(".py") or "/" in name:
        file = Path(name.removesuffix(".py") + ".py").expanduser().resolve()
        if not file.is_file():
            raise UserError(f"Cannot import {name}: there is no {file}. Correct the path.")
        with running_users_code(f"Importing {name}"):
            module = _import_file(file)
    else:
        _put_first(Path.cwd())
        with running_users_code(f"Importing {name}"):
            module = _import_name(name)
    if module is None:
        raise UserError(
            f"Cannot import {name!r} from {Path.cwd()}. Run from the folder that holds it, give "
            "the path of its file, or install it."
        )
    _imported.add(module.__name__)
    return module


def _import_name(name: str) -> Any:
    """None if it is missing itself; a module that it needs and lacks is an error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    return None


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
