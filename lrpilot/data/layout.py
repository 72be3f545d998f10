"""Where a table's examples start, and which columns hold their labels and their features."""

import re
from dataclasses import dataclass
from itertools import islice

from lrpilot.data.columns import LABEL_NAMES, chosen_label, find_label, is_identifier
from lrpilot.data.numerals import is_number
from lrpilot.data.sheet import SAMPLE_ROWS, Row, Sheet
from lrpilot.errors import UserError

_PIXEL = re.compile(r"(pixel|pix|px)[ _]?\d+|\d+x\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    names: list[str]  # of all the columns; empty if the table has no header
    titles: list[int]  # the lines above the table
    first_line: int  # of the examples
    width: int
    label: int
    features: list[int]
    identifiers: list[int]
    pixels: bool  # whether the features are named like pixels

    def name(self, column: int) -> str | int:
        return self.names[column] if self.names and self.names[column] else column + 1

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.names[column]!r})" if self.names else "")


def find_layout(sheet: Sheet, label_column: str | None) -> Layout:
    sample = list(islice(sheet.rows(), SAMPLE_ROWS))
    start, has_header = _find_start(sample, label_column)
    rows = sample[start + has_header :]
    if not rows:
        raise UserError(f"no examples follow the header on line {sample[start][0]}. Add some.")
    names = _names(sample[start][1], sheet.separator) if has_header else []
    width = len(names) or max(i + 1 for _, row in rows for i, c in enumerate(row) if c.strip())
    cells = {i: [row[i].strip() if i < len(row) else "" for _, row in rows] for i in range(width)}
    # Spreadsheets export the empty columns around a table too.
    columns = {i: c for i, c in cells.items() if any(c) or (names and names[i])}
    leftmost = min(columns)
    ids = [i for i, c in columns.items() if names and is_identifier(names[i], c, i == leftmost)]
    if label_column is None:
        label = find_label(names, {i: c for i, c in columns.items() if i not in ids})
    else:
        label = chosen_label(names, columns, label_column)
    features = [i for i in columns if i != label and i not in ids]
    if not features:
        raise UserError("the table has only labels. Add columns of numbers to predict them from.")
    if pixels := bool(names) and all(_PIXEL.fullmatch(names[i]) for i in features):
        features.sort(key=lambda i: [int(number) for number in re.findall(r"\d+", names[i])])
    titles, ids = [line for line, _ in sample[:start]], [i for i in ids if i != label]
    return Layout(names, titles, rows[0][0], width, label, features, ids, pixels)


def _find_start(sample: list[Row], label_column: str | None) -> tuple[int, bool]:
    """The first row below any titles, and whether it is a header."""
    filled = [[cell.strip().lower() for cell in row if cell.strip()] for _, row in sample]
    typical = max(2, sorted(map(len, filled))[len(filled) // 2] if filled else 0)
    wide = [i for i, cells in enumerate(filled) if 2 * len(cells) > typical]
    if len(wide) < 2:
        raise UserError(
            "there is no table of two or more rows and columns in it. Separate the cells with "
            "commas, semicolons, tabs or bars."
        )
    numeric = next((i for i in wide if any(map(is_number, filled[i]))), None)
    if numeric is None:
        raise UserError("the table has no numbers. Apart from the label, columns must be numeric.")
    # A label's name marks the header, also below titles with numbers in them, and in a first row
    # such as pandas's "0,1,2,label". Elsewhere beside numbers, the word is the name of a class.
    words = LABEL_NAMES | {w.lower() for w in [label_column] if w and not is_number(w)}
    named = [i for i in wide if words & {cell.lstrip("# ") for cell in filled[i]}]
    if textual := [i for i in named if not any(map(is_number, filled[i]))]:
        return next((i for i in textual if len(filled[i]) >= typical), textual[-1]), True
    if named == [numeric] or filled[numeric] == [str(i) for i in range(max(3, typical))]:
        return numeric, True
    above = [i for i in wide if i < numeric]
    return (above[-1], True) if above else (numeric, False)


def _names(cells: list[str], separator: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    # np.savetxt writes its header as a comment.
    if separator == " " and names[0] == "#":
        return names[1:]
    return [re.sub(r"^#\s*(?=.)", "", names[0]), *names[1:]]
