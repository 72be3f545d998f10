"""Bad input ends in one clear message, not in a traceback."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """Bad input or a bad setup. The message names the cause and the cure."""


def refuse(problems: Sequence[str]) -> None:
    """Raise all the problems at once, if there are any."""
    if len(problems) > 1:
        raise UserError(f"{len(problems)} problems:" + "".join(f"\n  - {p}" for p in problems))
    if problems:
        raise UserError(problems[0])


def exit_on_user_error(command: Callable[[], T]) -> T:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not fit the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
