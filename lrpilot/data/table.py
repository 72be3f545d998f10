"""Tables of numbers with a label column, as Kaggle and spreadsheets save them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from lrpilot.data import limits
from lrpilot.data.labels import encode_labels
from lrpilot.data.numerals import decimal_mark, is_number, parse_number
from lrpilot.data.parts import Corpus, Part
from lrpilot.data.sheet import SAMPLE_ROWS, Row, Sheet
from lrpilot.errors import UserError

# In order of preference. "y" is not among them, since it is as often a coordinate.
_LABEL_NAMES = ({"label", "labels"}, {"class", "target", "category", "species", "outcome"})
_ROW_NUMBER = re.compile(r"|#|id|index|row|unnamed: \d+")
_PIXEL = re.compile(r"(pixel|pix|px)[ _]?\d+|\d+x\d+")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
_MISSING = re.compile(r"|NA|N/A|n/a|NaN|nan|NULL|null|\?|#N/A|#[A-Z/0]+[!?]")
_NOT_PLAIN = re.compile(r"[^-+0-9.eE]")
_MNIST_PIXELS = 28 * 28


@dataclass(frozen=True)
class _Layout:
    names: list[str]  # of all the columns; empty if the table has no header
    first_line: int  # of the examples
    width: int
    label: int
    features: list[int]
    blank: list[int]  # columns with no name and nothing in them

    def describe(self, line: int, column: int) -> str:
        name = f" ('{self.names[column]}')" if self.names else ""
        return f"line {line}, column {column + 1}{name}"


def read_table(path: Path) -> Corpus:
    limits.check_decoded_size(path.stat().st_size)
    sheet = Sheet(path)
    layout = _find_layout(list(islice(sheet, SAMPLE_ROWS)))
    mark = decimal_mark(_examples(sheet, layout), sheet.separator)

    values, labels = bytearray(), []
    first_lines: dict[str, int] = {}
    for line, (*cells, label) in _examples(sheet, layout):
        values += _parse_features(cells, mark, line, layout).tobytes()
        labels.append(_parse_label(label, mark, line, layout))
        first_lines.setdefault(labels[-1], line)
        limits.check_decoded_size(len(values))
    _check_strays(labels, first_lines)

    x = np.frombuffer(values, np.float32).reshape(len(labels), -1)
    encoded, classes = encode_labels({"train": np.array(labels, object)})
    return Corpus({"train": Part(_as_images(x, layout), encoded["train"])}, classes)


def _find_layout(sample: list[Row]) -> _Layout:
    names, rows = _find_header(sample)
    width = len(names) or max(i + 1 for _, row in rows for i, c in enumerate(row) if c.strip())
    # Spreadsheets export the empty columns around a table too.
    columns = [[row[i].strip() if i < len(row) else "" for _, row in rows] for i in range(width)]
    used = [i for i in range(width) if any(columns[i]) or (names and names[i])]
    blank = sorted(set(range(width)) - set(used))
    if names:
        used = [i for i in used if not _is_row_number(names[i], i == used[0])]
    label = _find_label(names, {i: columns[i] for i in used})
    features = [i for i in used if i != label]
    if not features:
        raise UserError("the table has only labels. Add columns of numbers to predict them from.")
    if _are_pixels(names, features):
        features.sort(key=lambda i: [int(number) for number in re.findall(r"\d+", names[i])])
    return _Layout(names, rows[0][0], width, label, features, blank)


def _are_pixels(names: list[str], features: list[int]) -> bool:
    return bool(names) and all(_PIXEL.fullmatch(names[i].lower()) for i in features)


def _is_row_number(name: str, leftmost: bool) -> bool:
    """Such a column would give away the label of a table that is sorted by class."""
    return bool(_ROW_NUMBER.fullmatch(name.lower())) and (leftmost or name.lower() == "id")


def _find_header(sample: list[Row]) -> tuple[list[str], list[Row]]:
    """The column names, if there are any, and the rows below them. Titles are left out."""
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
    words = set().union(*_LABEL_NAMES)
    named = [i for i in wide if words & set(filled[i])]
    above = [i for i in wide if i < numeric]
    textual = [i for i in named if not any(map(is_number, filled[i]))]
    if textual:
        header = next((i for i in textual if len(filled[i]) >= typical), textual[-1])
    elif named == [numeric]:
        header = numeric
    elif above:
        header = above[-1]
    else:
        return [], sample[numeric:]
    if header == len(sample) - 1:
        raise UserError(f"no examples follow the header on line {sample[header][0]}. Add some.")
    names = [cell.strip() for cell in sample[header][1]]
    while not names[-1]:
        names.pop()
    return names, sample[header + 1 :]


def _find_label(names: list[str], columns: dict[int, list[str]]) -> int:
    for words in _LABEL_NAMES if names else ():
        matches = [i for i in columns if names[i].lower() in words]
        if len(matches) > 1:
            raise UserError(
                f"the columns {' and '.join(repr(names[i]) for i in matches)} could each be the "
                "label. Name just one of them 'label'."
            )
        if matches:
            return matches[0]
    text = [i for i, cells in columns.items() if all(cells) and not any(map(is_number, cells))]
    if names and names[max(columns, default=0)].lower() == "y" and not text:
        if "x" not in map(str.lower, names):
            return max(columns)
    elif len(text) == 1 and (text[0] == max(columns) or not names):
        return text[0]
    elif not names and len(columns) == 1 + _MNIST_PIXELS:
        ends = [i for i in (min(columns), max(columns)) if len(set(columns[i])) > 1]
        if len(ends) == 1:  # an MNIST corner is blank, and its labels vary
            return ends[0]
    if not names:
        raise UserError("the table has no header. Add one that names the label column 'label'.")
    shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise UserError(f"it is unclear which column ({shown}) is the label. Name it 'label'.")


def _examples(sheet: Sheet, layout: _Layout) -> Iterator[Row]:
    """Each example's features, then its label."""
    pick = itemgetter(*layout.features, layout.label)
    for line, cells in sheet:
        if line < layout.first_line:
            continue
        extra = cells[layout.width :] + [cells[i] for i in layout.blank if i < len(cells)]
        if len(cells) < layout.width or any(cell.strip() for cell in extra):
            raise UserError(
                f"line {line} has {len(cells)} cells, which do not match the table's "
                f"{layout.width} columns. Correct or remove that line."
            )
        yield line, list(pick(cells))


def _parse_features(cells: list[str], mark: str, line: int, layout: _Layout) -> np.ndarray:
    text = "".join(cells)
    with np.errstate(over="ignore"):
        if not _NOT_PLAIN.search(text) and (mark == "." or "." not in text):
            try:
                row = np.array(cells, np.float32)
            except ValueError:
                row = np.full(len(cells), np.nan, np.float32)
            if np.isfinite(row).all():
                return row
        row = np.array([parse_number(cell, mark) for cell in cells], np.float32)
    if (bad := np.flatnonzero(~np.isfinite(row))).size:
        where, cell = layout.describe(line, layout.features[bad[0]]), cells[bad[0]].strip()
        if not cell:
            raise UserError(f"{where} is empty. Fill it in, or remove that line.")
        raise UserError(
            f"{where} holds {cell[:40]!r}, which is not a float32 number with '{mark}' as its "
            "decimal mark. Write a plain number there, or remove that line or column."
        )
    return row


def _parse_label(cell: str, mark: str, line: int, layout: _Layout) -> str:
    cell, where = cell.strip(), layout.describe(line, layout.label)
    if _MISSING.fullmatch(cell):
        raise UserError(f"{where} has no label ({cell!r}). Fill it in, or remove that line.")
    if "\n" in cell or "\r" in cell:
        raise UserError(f"{where} runs over several lines. Close the quote that opens there.")
    value = parse_number(cell, mark)
    if value is None or cell.isalpha() or abs(value) >= 2**53:
        return cell
    if not value.is_integer():
        raise UserError(f"{where} holds {cell!r}. A label must be a name or a whole number.")
    return str(int(value))


def _check_strays(labels: list[str], first_lines: dict[str, int]) -> None:
    """Refuse rows that would otherwise pass for a small class of their own."""
    counts = Counter(labels)
    if _SUMMARY.fullmatch(last := labels[-1]) and counts[last] == 1:
        raise UserError(f"line {first_lines[last]} is a summary ('{last}'). Remove it.")
    words = [label for label in counts if not is_number(label)]
    if words and sum(counts[word] for word in words) <= max(1, len(labels) // 100):
        raise UserError(
            f"line {first_lines[words[0]]} has the label {words[0]!r}, and nearly all others are "
            "numbers. Give it a number, or remove that line."
        )


def _as_images(x: np.ndarray, layout: _Layout) -> np.ndarray:
    side = math.isqrt(x.shape[1])
    named = _are_pixels(layout.names, layout.features)
    in_range = x.min() >= 0 and x.max() <= 255
    pixels = x.astype(np.uint8) if in_range else x
    is_bytes = in_range and np.array_equal(pixels, x)
    if (named and side**2 == x.shape[1]) or (is_bytes and x.shape[1] == _MNIST_PIXELS):
        return (pixels if is_bytes else x).reshape(-1, 1, side, side)
    return x
