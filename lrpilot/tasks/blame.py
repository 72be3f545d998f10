"""Turns an error in the user's code into one message, with their file and line."""

import contextlib
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from lrpilot.errors import UserError

_FOREIGN = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent)
_FRAME = re.compile(r'^ +File "(.+)", line (\d+).*(?:\n    .*)*', re.MULTILINE)


def is_users_file(path: str) -> bool:
    """Not so for Python's own files, installed packages, and lrpilot's."""
    file = Path(path)
    if {"site-packages", "dist-packages"} & set(file.parts) or not file.is_absolute():
        return False
    return file.suffix == ".py" and not any(map(file.is_relative_to, _FOREIGN))


def place_of(error: BaseException) -> str:
    """The last line of the user's own code that the error went through, as " at FILE:LINE"."""
    frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    frames += _FRAME.findall(str(error))  # a DataLoader quotes the traceback of its worker
    own = [f" at {Path(file).name}:{line}" for file, line in frames if is_users_file(file)]
    return own[-1] if own else ""


def _cause(error: BaseException) -> str:
    *before, last = _FRAME.split(str(error))
    return last.strip() if before else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def blamed_on(what: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} fails{place_of(error)}: {_cause(error)}") from error
