"""Decoded arrays on disk, mapped copy-on-write so that processes share their pages.

An entry is one file: a line of JSON, then the arrays' bytes, each aligned to 64.
"""

import hashlib
import json
import math
import mmap
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from filelock import FileLock

from lrpilot.files import atomic_write

Arrays = dict[str, np.ndarray]

FORMAT = 3  # raise it whenever a reader's result, the shuffle or the layout changes
_ALIGNMENT = 64


def cache_dir() -> Path:
    if chosen := os.environ.get("LRPILOT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lrpilot"


def stamp_of(paths: Iterable[str | Path]) -> str:
    """A digest that changes when one of these files is added, removed, renamed or rewritten."""
    digest = hashlib.sha256()
    for path in paths:
        info = os.stat(path)  # noqa: PTH116 (a Path for each of 60,000 images doubles the time)
        # ctime catches a same-sized replacement by a tool that preserves mtime.
        digest.update(os.fsencode(f"{path}\0{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"))
    return digest.hexdigest()


def cached(identity: str, stamp: str, build: Callable[[], Arrays]) -> Arrays:
    """The arrays of `build()`, which runs only if the entry is missing, stale or damaged."""
    stamp = f"{FORMAT} {stamp}"
    with ExitStack() as stack:
        try:
            path = cache_dir() / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]}.arrays"
            if arrays := _read(path, stamp):
                return arrays
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not os.environ.get("LRPILOT_CACHE"):  # our own folder, with whatever lies in it
                path.parent.chmod(0o700)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except (OSError, RuntimeError) as error:  # a container's user may have no home folder
            _warn(error)
            return build()
        if arrays := _read(path, stamp):
            return arrays
        built = build()
        try:
            _write(path, stamp, built)
        except OSError as error:
            _warn(error)
        return _read(path, stamp) or built


def _warn(error: Exception) -> None:
    warnings.warn(
        f"The data cache cannot be written ({getattr(error, 'strerror', None) or error}), so each "
        "process decodes its own copy. Set LRPILOT_CACHE to a writable folder with free space.",
        stacklevel=1,
    )


def _write(path: Path, stamp: str, arrays: Arrays) -> None:
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    with atomic_write(path) as file:
        Path(file.name).chmod(0o600)  # the source may be private
        file.write(json.dumps({"stamp": stamp, "arrays": layout}).encode() + b"\n")
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(np.ascontiguousarray(array).data)


def _read(path: Path, stamp: str) -> Arrays | None:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(2**16))
            if header["stamp"] != stamp:
                return None
            offset = file.tell()
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        arrays = {}
        for name, (dtype, shape) in header["arrays"].items():
            offset += -offset % _ALIGNMENT
            arrays[name] = np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return arrays
