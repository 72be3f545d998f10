"""A status line: live and coloured on a terminal, plain and occasional when piped."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TextIO

_PIPED_SECONDS, _LIVE_SECONDS = 10.0, 0.2
_PIPED_SHARE, _LONGEST_SILENCE = 0.2, 600.0  # a log's lines thin out as the run gets older


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


def is_terminal(stream: TextIO) -> bool:
    """Whether a line can be drawn over."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


class StatusLine:
    def __init__(self) -> None:
        self.live = is_terminal(sys.stdout)
        self.coloured = self.live and not os.environ.get("NO_COLOR")
        self.began = self.shown = time.monotonic()

    def _paint(self, text: str, colour: str | None) -> str:
        if colour is None or not self.coloured:
            return text
        import crayons  # importing it wraps sys.stdout

        return str(getattr(crayons, colour)(text, always=True))

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or terminal must not end a long run
            print(text, end="", flush=True)

    def clear(self) -> None:
        if self.live:
            self._write("\r\033[K")

    def say(self, message: str, colour: str | None = None) -> None:
        self.clear()
        self._write(self._paint(message, colour) + "\n")

    def show(self, parts: Sequence[tuple[str, str | None]], share: float | None = None) -> None:
        """Parts are (text, colour). Those that do not fit the terminal are left off.

        `share` is how much of the work is done.
        """
        gap = min(max(_PIPED_SHARE * (self.shown - self.began), _PIPED_SECONDS), _LONGEST_SILENCE)
        if time.monotonic() - self.shown < (_LIVE_SECONDS if self.live else gap):
            return
        self.shown, parts = (
            time.monotonic(),
            [(f"{min(share, 0.99):.0%}", None), *parts] if share else [*parts],
        )
        while self.live and sum(len(text) + 3 for text, _ in parts) > _columns() + 2:
            parts.pop()
        line = " | ".join(self._paint(*part) for part in parts)
        self._write(f"\r{line}\033[K" if self.live else line + "\n")


def _columns() -> int:
    return shutil.get_terminal_size().columns
