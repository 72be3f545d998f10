"""Users' words: decoded as they say, and quoted back to them."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lrpilot.errors import UserError


@contextmanager
def decoding(what: str, encoding: str | None) -> Iterator[str]:
    """The encoding to read `what` in."""
    try:
        yield encoding or "utf-8"
    except UnicodeError:
        raise UserError(
            f"{what} is not text in {encoding or 'UTF-8'}. Name its encoding with --encoding, such "
            "as cp1252 (Western Windows), cp1251 (Cyrillic) or utf-16, or save it in UTF-8."
        ) from None


def as_name(value: str | bytes, encoding: str | None = None) -> str:
    """A name in one spelling: macOS stores accents as characters of their own."""
    if isinstance(value, bytes):
        with decoding(f"the name {value[:40]!r}", encoding) as codec:
            value = value.decode(codec)
    return unicodedata.normalize("NFC", " ".join(value.split()))


def listed(names: Sequence[object], most: int = 10) -> str:
    """Quoted, so that a comma or a control character in a name stays part of it."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
