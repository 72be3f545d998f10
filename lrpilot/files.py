"""Writes a file whole or not at all."""

import contextlib
import os
from pathlib import Path

from lrpilot.errors import UserError


def write_atomically(path: Path, content: bytes) -> None:
    """A kill, a power cut or a full disk leaves the earlier file as it was.

    The temporary name is fixed, so kills do not pile up leftovers. One process writes a path.
    """
    temporary = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        kept = " The earlier file is intact." if os.path.isfile(path) else ""  # noqa: PTH113
        raise UserError(
            f"Cannot write {path}: {error.strerror}.{kept} Free some space, or make the folder "
            "writable."
        ) from error
