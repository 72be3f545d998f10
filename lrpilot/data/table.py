"""Tables of numbers with a label column, as Kaggle and spreadsheets save them."""

import math
import re
from array import array
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from lrpilot.data import limits
from lrpilot.data.columns import MNIST_PIXELS, TOTAL, counts_rows, gives_away, named_as_id
from lrpilot.data.labels import encode_labels
from lrpilot.data.layout import Layout
from lrpilot.data.numerals import class_of, decimal_mark, is_number, parse_numbers
from lrpilot.data.parts import Corpus, Part
from lrpilot.data.sheet import UNICODE, Sheet
from lrpilot.data.text import listed
from lrpilot.errors import UserError

_PIXEL = re.compile(r"(pixel|pix|px)[ _]?\d+|\d+x\d+", re.IGNORECASE)
_FLOAT32_MAX = 2.0**128 - 2.0**103  # from here on, a number rounds to infinity
_A_TOTAL = "looks like a total or a mean. Remove it, and any like it."


def read_table(
    path: Path, label: str | None, encoding: str | None, keep: Sequence[str], drop: Sequence[str]
) -> Corpus:
    limits.check_decoded_size(path.stat().st_size)
    sheet = Sheet(path.read_bytes(), encoding)
    layout = Layout(sheet, label, keep, drop)
    x, labels, lines = _read_examples(sheet, layout)
    encoded, classes = encode_labels({"train": np.array(labels, object)})
    if stray := _find_stray(x, labels, bool(layout.names)):
        raise UserError(f"line {lines[stray[0]]} {stray[1]}")
    if not keep:
        _check_row_numbers(x, encoded["train"], layout)
    guessed = not encoding and sheet.encoding not in UNICODE
    notes = {
        "Text": f"read as {sheet.encoding}; if names look wrong, give --encoding" * guessed,
        "Label": layout.describe(layout.label),
        "Features": listed([*map(layout.name, layout.features)]),
        "Left out, as row numbers or identifiers": layout.describe(*layout.identifiers),
        "Left out, as empty": listed([n for n in map(layout.name, layout.empty) if type(n) is str]),
        "Left out, as titles": f"line {listed(layout.titles)}" if layout.titles else "",
    }
    part = Part(_as_images(x.astype(np.float32), layout), encoded["train"])
    return Corpus({"train": part}, classes, notes)


def _read_examples(sheet: Sheet, layout: Layout) -> tuple[np.ndarray, list[str], list[int]]:
    """The features, the label and the line of each row."""
    features, needed = layout.features, max(layout.label, *layout.features, *layout.identifiers) + 1
    mark = decimal_mark(sheet.rows(layout.first_line), [*features, layout.label], sheet.separator)
    values, labels, lines = array("d"), [], []
    for line, cells in sheet.rows(layout.first_line):
        row = cells + [""] * (needed - len(cells))
        numbers = parse_numbers([row[i] for i in features], mark)
        label = class_of(row[layout.label], mark)
        fits = len(cells) >= needed and not any(cells[layout.width :])
        if not (fits and label and all(map(_FLOAT32_MAX.__gt__, map(abs, numbers)))):
            above = np.array(values).reshape(-1, len(features))
            captioned = any(TOTAL.fullmatch(cell) and cell not in labels for cell in cells)
            totals = [above.sum(0), above.mean(0)] if len(above) > 1 else []
            if captioned or any(_is_sum(np.array(numbers), total) for total in totals):
                raise UserError(f"line {line} {_A_TOTAL}")
            if not fits:
                raise UserError(
                    f"the table has {layout.width} columns, and line {line} has {len(cells)}, from "
                    f"{cells[0][:40]!r} on. Correct or remove that line."
                )
            i = next(compress(features, ~(np.abs(numbers) < _FLOAT32_MAX)), layout.label)
            raise UserError(f"line {line}, {layout.describe(i)} {_fault(row[i], i, layout, mark)}")
        values.fromlist(numbers)
        labels.append(label)
        lines.append(line)
        limits.check_decoded_size(4 * len(values))
    return np.frombuffer(values).reshape(len(labels), -1), labels, lines


def _fault(cell: str, column: int, layout: Layout, mark: str) -> str:
    what = f"holds {cell[:40]!r}" if cell else "is empty"
    what += " (if it should not, give --encoding)" * (not cell.isascii())
    if column == layout.label:
        return f"{what}. Write a class's name or whole number, or change --label-column."
    return (
        f"{what}. Write a float32 number there, with '{mark}' as its decimal mark, or remove that "
        f"line, or give {layout.dropping(column)}"
    )


def _check_row_numbers(x: np.ndarray, y: np.ndarray, layout: Layout) -> None:
    columns = dict(zip(layout.features, x.T, strict=True))
    suspects = [i for i in columns if named_as_id(str(layout.name(i))) or counts_rows(columns[i])]
    if leaks := [i for i in suspects if gives_away(columns[i], y)]:
        keeping = f"--columns 1-{layout.width}"
        if layout.identifiers or layout.dropped:
            keeping += f" {layout.dropping(*layout.identifiers)}"
        raise UserError(
            f"{layout.describe(*leaks)} may only number the rows, and the classes come in that "
            f"order, so it would give the label away. To leave it out, give "
            f"{layout.dropping(*leaks)}\nIf it is data, give {keeping}"
        )


def _find_stray(x: np.ndarray, labels: list[str], has_header: bool) -> tuple[int, str] | None:
    """A row that would otherwise pass for an example, and what is wrong with it."""
    places: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        places.setdefault(label, []).append(row)
    words = [label for label in places if not is_number(label)]
    if not has_header and [w for w in words if len(places[w]) == 1] == labels[:1]:
        return 0, f"may be a header. If so, give --label-column {labels[0]!r}. If not, add one."
    # Sums show a total in any language, and leave "Total gastrectomy" a class.
    x = x[:, :64]
    before = np.vstack([np.zeros_like(x[:1]), x.cumsum(0)])
    footer = max((rows[-1] for rows in places.values() if len(rows) > 1), default=len(x))
    for label, rows in places.items():
        fewest = 2 if "total" in label.lower() else 3
        spans = zip([0, *(row + 1 for row in rows)], rows, strict=False)
        if (
            all(b - a >= fewest and _is_sum(x[b], before[b] - before[a]) for a, b in spans)
            or (len(rows) == 1 and len(x) > 4 and _is_sum(x[rows[0]], before[-1] - x[rows[0]]))
            or (rows[0] > footer and len(rows) == 1 and TOTAL.fullmatch(label))
        ):
            return rows[0], _A_TOTAL
    if words and sum(len(places[word]) for word in words) <= max(1, len(labels) // 100):
        return places[words[0]][0], f"has the label {words[0]!r} among numbers. Give it a number."
    return None


def _is_sum(row: np.ndarray, sums: np.ndarray) -> bool:
    known = np.isfinite(row) & (sums != 0)
    return 2 * np.isclose(row, sums, rtol=1e-3, atol=0)[known].sum() > known.sum()


def _as_images(x: np.ndarray, layout: Layout) -> np.ndarray:
    side, names = math.isqrt(x.shape[1]), [str(layout.name(i)) for i in layout.features]
    if named := side**2 == len(names) > 1 and all(map(_PIXEL.fullmatch, names)):
        places = [[int(number) for number in re.findall(r"\d+", name)] for name in names]
        x = x[:, sorted(range(len(names)), key=places.__getitem__)]
    is_bytes = x.min() >= 0 and x.max() <= 255 and np.array_equal(x.astype(np.uint8), x)
    if named or (is_bytes and len(names) == MNIST_PIXELS):
        return (x.astype(np.uint8) if is_bytes else x).reshape(-1, 1, side, side)
    return x
