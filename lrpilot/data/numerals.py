"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from lrpilot.data.text import as_name
from lrpilot.errors import UserError

_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", *_ERRORS}
_UNITS = "[$€£¥%]"  # a spreadsheet saves a cell as it is shown
_GAPS = "'\u2019 \xa0\u202f"  # between thousands


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})+|\d+)"
    number = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"[-+\u2212]?(?:[$€£¥] ?)?{number}(?:[ \xa0]?{_UNITS})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    mark: str.maketrans(mark + "\u2212", ".-", thousands + _GAPS + _UNITS)
    for mark, thousands in [(".", ","), (",", ".")]
}
_BOOLEANS = {"true": 1.0, "false": 0.0}


def parse_number(cell: str, mark: str) -> float | None:
    """The value of a cell in a file whose decimal mark is `mark`, if it has one."""
    if _PATTERNS[mark].fullmatch(cell):
        return float(cell.translate(_TO_PYTHON[mark])) / (100 if cell[-1] == "%" else 1)
    return _BOOLEANS.get(cell.lower())


def parse_numbers(cells: list[str], mark: str) -> list[float]:
    """With NaN for a cell that has no value. Rows of plain numbers take a short cut."""
    if mark == "." and "_" not in "".join(cells):  # float() takes 3_0 for 30
        with suppress(ValueError):
            return list(map(float, cells))
    return [math.nan if (value := parse_number(c, mark)) is None else value for c in cells]


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in _PATTERNS)


@lru_cache(2**12)
def class_of(cell: str, mark: str) -> str | None:
    """1.0 and 1 are one class. A gap or a fraction is none."""
    value = None if cell.isalpha() or re.search(_UNITS, cell) else parse_number(cell, mark)
    if value is None or abs(value) >= 2**53:
        return None if not cell or cell in MISSING else as_name(cell)
    return str(int(value)) if value.is_integer() else None


def decimal_mark(rows: Iterable[tuple[int, list[str]]], columns: list[int], separator: str) -> str:
    """The mark of the first number that can be read in only one way."""
    doubt = None
    for line, cells in rows:
        text = "".join(cells)
        if "." not in text and "," not in text:
            continue
        for cell in (cells[i] for i in columns if i < len(cells)):
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if (point is None) != (comma is None):
                return "," if point is None else "."
            # Between commas, a point is decimal: no locale groups with points and lists so.
            if point != comma and (separator != "," or "," in cell):
                doubt = doubt or (line, cell, point, comma)
    if doubt:
        raise UserError(
            "'{1}' on line {0} could be {2:g} or {3:g}, and no other number settles it. Save the "
            "table with commas between cells, decimal points and no thousands marks.".format(*doubt)
        )
    return "."
