"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

from lrpilot.errors import UserError


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}'\u2019 \xa0\u202f]\d{{3}})+"
    return re.compile(
        rf"[-+\u2212]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    mark: str.maketrans(mark + "\u2212", ".-", thousands + "'\u2019 \xa0\u202f")
    for mark, thousands in [(".", ","), (",", ".")]
}
_BOOLEANS = {"true": 1.0, "false": 0.0}


def parse_number(cell: str, mark: str) -> float | None:
    """The value of a cell in a file whose decimal mark is `mark`, if it has one."""
    cell = cell.strip()
    if _PATTERNS[mark].fullmatch(cell):
        return float(cell.translate(_TO_PYTHON[mark]))
    return _BOOLEANS.get(cell.lower())


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in _PATTERNS)


def whole_numbers(cells: list[str]) -> list[int]:
    """The numbers among the cells, or none if one of them has a fraction."""
    values = [parse_number(cell, "," if "," in cell else ".") for cell in cells]
    numbers = [value for value in values if value is not None]
    return list(map(int, numbers)) if all(n.is_integer() for n in numbers) else []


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
                doubt = doubt or (line, cell.strip(), point, comma)
    if doubt:
        raise UserError(
            "'{1}' on line {0} could be {2:g} or {3:g}, and no other number settles it. Save the "
            "table with commas between cells, decimal points and no thousands marks.".format(*doubt)
        )
    return "."
