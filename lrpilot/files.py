"""Writing and reading files in ways that a kill, a full disk or a second run cannot spoil."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from lrpilot.errors import UserError

_CURE = "Free some space, or make the folder writable."


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A kill, a power cut, a full disk or an exception leaves the earlier file as it was.

    The temporary name is fixed, so kills do not pile up leftovers. One process writes a path.
    """
    temporary = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """`atomic_write` for content that is at hand, with a message for the user if it fails."""
    try:
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        kept = " The earlier file is intact." if os.path.isfile(path) else ""  # noqa: PTH113
        raise UserError(f"Cannot write {path}: {error.strerror}.{kept} {_CURE}") from error


def refuse_foreign(path: Path, mark: bytes, what: str, flag: str = "--out") -> None:
    """Passes if `path` is free or empty, or if `mark` matches its start, as it does in our own."""
    try:
        ours = not path.is_symlink() and re.match(mark + rb"|\Z", path.read_bytes(), re.DOTALL)
    except OSError:
        ours = False
    if not ours and os.path.lexists(path):
        raise UserError(f"{path} exists, and is not {what}. Move it, or choose another {flag}.")


def append_lines(path: Path, text: str) -> None:
    """Starts a new line first if a kill or a full disk cut the last one off."""
    try:
        with path.open("a+b") as file:
            size = file.tell()
            file.seek(max(0, size - 1))
            cut_off = size > 0 and file.read(1) != b"\n"
            file.write(b"\n" * cut_off + text.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. {_CURE}") from error


def read_records(path: Path) -> list[dict[str, Any]]:
    """The objects of a JSON Lines file, less any line that was cut off."""
    records = []
    try:
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    records.append(json.loads(line))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return [record for record in records if isinstance(record, dict)]


@contextlib.contextmanager
def claim_folder(lock: Path, flag: str) -> Iterator[None]:
    """Keeps other runs out. The operating system frees the lock when the process dies."""
    with contextlib.ExitStack() as held:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=lock.parent).close()
            held.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {lock.parent}. Stop it, or choose another {flag}."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {lock.parent}: {error.strerror}. Nothing was changed. Choose "
                f"another {flag}."
            ) from error
        yield
