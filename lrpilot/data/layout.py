"""Where a table's examples start, and which columns hold their labels and their features."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice

from lrpilot.data import columns as kinds
from lrpilot.data.numerals import MISSING, is_number
from lrpilot.data.sheet import SAMPLE_ROWS, Row, Sheet
from lrpilot.data.text import as_name, listed
from lrpilot.errors import UserError


class Layout:
    """What the user chose, and otherwise what the table shows beyond doubt."""

    def __init__(
        self, sheet: Sheet, label: str | None, keep: Sequence[str], drop: Sequence[str]
    ) -> None:
        rows = list(islice(sheet.rows(), SAMPLE_ROWS))
        header, start = _find_start([cells for _, cells in rows], label)
        self.first_line = rows[start][0]
        self.titles = [rows[i][0] for i in range(start) if i != header]
        self.names = [] if header is None else _names(rows[header][1], sheet.separator)
        self.width = len(self.names) or max(len(cells) for _, cells in rows[start:])
        sample = _columns(rows[start:], range(self.width))

        # A column is left out unasked only on the evidence of all its cells.
        blank = [i for i in sample if not any(sample[i])]
        leftmost = min({*sample} - {*blank}, default=0)
        named = [
            i for i, n in enumerate(self.names) if kinds.may_identify(n) and (n or i == leftmost)
        ]
        whole = _columns(sheet.rows(self.first_line), blank + named) if blank + named else {}
        self.empty = [i for i in blank if not any(whole[i])]
        ids = [i for i in named if any(whole[i]) and kinds.is_identifier(self.names[i], whole[i])]

        kept, self.dropped = self._all(keep, "--columns"), self._all(drop, "--drop-columns")
        out = {*ids, *self.dropped, *(i for i in self.empty if self.name(i) == i + 1)}
        rest = {i: cells for i, cells in sample.items() if i not in out}
        self.label = self._evident(rest) if label is None else self._one(label, "--label-column")
        self.identifiers = [i for i in ids if i != self.label and i not in kept]
        out = {self.label, *self.dropped, *self.empty, *self.identifiers}
        self.features = [i for i in kept or sample if i not in out]
        if not self.features:
            raise UserError("no column is left beside the label. Add or choose some with numbers.")
        if text := [i for i in self.features if kinds.is_text(sample[i])]:
            raise UserError(
                f"the label is {self.describe(self.label)} (--label-column names another), and "
                f"there is also text in {self.describe(*text)}. Write numbers there, or give "
                f"{self.dropping(*text)}"
            )

    def name(self, column: int) -> str | int:
        return self.names[column] if self.names and self.names[column] else column + 1

    def describe(self, *columns: int) -> str:
        return ", ".join(
            f"column {i + 1}" + (f" ({self.names[i]!r})" if self.names else "") for i in columns
        )

    def dropping(self, *columns: int) -> str:
        """The flag, as a shell takes it, that leaves out these columns too."""
        names = {i: str(self.name(i)) for i in sorted({*self.dropped, *columns})}
        plain = [
            i
            for i, n in names.items()
            if self._matches(n) == [i] and n.isprintable() and n[0] != "-"
        ]
        return shlex.join(
            ["--drop-columns", *(names[i] if i in plain else str(i + 1) for i in names)]
        )

    def _evident(self, columns: kinds.Columns) -> int:
        if len(found := kinds.label_candidates(self.names, columns)) == 1:
            return found[0]
        raise UserError(
            f"it is unclear which column ({listed([*map(self.name, found or columns)])}) is the "
            "label. Give --label-column its name, or its number from 1."
        )

    def _all(self, words: Sequence[str], flag: str) -> list[int]:
        """Each word is a column, a range such as 2-5, or several of those between commas."""
        columns: set[int] = set()
        for item in (i for w in words for i in ([w] if self._matches(w) else w.split(",")) if i):
            span = not self._matches(item) and re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)
            if span and 1 <= int(span[1]) <= int(span[2]) <= self.width:
                columns.update(range(int(span[1]) - 1, int(span[2])))
            else:
                columns.add(self._one(item, flag))
        return sorted(columns)

    def _one(self, word: str, flag: str) -> int:
        if len(matches := self._matches(word)) == 1:
            return matches[0]
        raise UserError(
            f"{len(matches) or 'none'} of its columns ({listed(self.names) or 'with no header'}) "
            f"are named {word!r}. Give {flag} a name, or a number from 1 to {self.width}."
        )

    def _matches(self, word: str) -> list[int]:
        """The columns of that name, or else the one of that number."""
        for spell in (as_name, _folded):
            if found := [i for i, name in enumerate(self.names) if spell(name) == spell(word)]:
                return found
        return [i for i in range(self.width) if str(i + 1) == word.strip()]


def _find_start(rows: list[list[str]], label: str | None) -> tuple[int | None, int]:
    """The places of the header, if there is one, and of the first example."""
    filled = [sum(map(bool, row)) for row in rows]
    numbers = [sum(is_number(cell) or cell in MISSING for cell in row) for row in rows]
    words = kinds.LABEL_NAMES | {_folded(w) for w in [label] if w and not is_number(w)}
    width, usual = (sorted(c)[len(rows) // 2] if rows else 0 for c in (filled, numbers))
    wide = [i for i in range(len(rows)) if 2 * filled[i] > max(2, width)]
    first = next((i for i in wide if 2 * numbers[i] > usual), None)
    if first is None or len(wide) < 2:
        raise UserError(
            "there is no table of numbers in it, with two or more rows and columns. Separate the "
            "cells with commas, semicolons, tabs or bars."
        )

    def recurs(i: int) -> bool:  # as a class does, and a name or a unit does not
        below = {pair for row in rows[max(i + 1, first) :] for pair in enumerate(row)}
        return any(
            cell and not is_number(cell) and (j, cell) in below for j, cell in enumerate(rows[i])
        )

    def names_label(i: int) -> bool:
        return bool(words & {*map(_folded, rows[i])})

    above = [i for i in wide if i < first and not (numbers[i] and recurs(i))]
    if not any(filled[i] >= width and not numbers[i] for i in above) and first + 1 < len(rows):
        # Names may be numbers, such as wavelengths, or the 0, 1, 2 that pandas gives.
        numbered = [*filter(None, rows[first])] == [*map(str, range(max(3, width)))]
        if numbered or (names_label(first) and not recurs(first)):
            return first, first + 1
    header = max(above, key=lambda i: (names_label(i), len({*rows[i]} - {""})), default=None)
    below = range(0 if header is None else header + 1, first)  # units, comments or faulty examples
    faulty = [i for i in below if (numbers[i] or recurs(i)) and rows[i][0][:1] != "#"]
    return header, min([first, *faulty])


def _names(header: list[str], separator: str) -> list[str]:
    """np.savetxt writes its header as a comment."""
    if separator == " " and header[0] == "#":
        return header[1:]
    return [re.sub(r"^#\s*(?=.)", "", header[0]), *header[1:]]


def _folded(name: str) -> str:
    return as_name(name).lstrip("# ").casefold()


def _columns(rows: Iterable[Row], places: Sequence[int]) -> kinds.Columns:
    cells = [[row[i] if i < len(row) else "" for i in places] for _, row in rows]
    return dict(zip(places, map(list, zip(*cells, strict=True)), strict=True))
