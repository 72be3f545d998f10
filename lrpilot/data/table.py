"""Tables of numbers with a label column, as Kaggle and spreadsheets save them."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from lrpilot.data import limits
from lrpilot.data.columns import MNIST_PIXELS
from lrpilot.data.labels import encode_labels
from lrpilot.data.layout import Layout, find_layout
from lrpilot.data.numerals import decimal_mark, is_number, parse_number
from lrpilot.data.parts import Corpus, Part
from lrpilot.data.sheet import Row, Sheet
from lrpilot.data.text import listed
from lrpilot.errors import UserError

_SUMMARY = re.compile(r"((grand |sub-?)?totals?|sum|mean|average):?", re.IGNORECASE)
_TOTAL = re.compile(r"(.+ |sub-?)?totals?( .+|:)?", re.IGNORECASE)
_MISSING = re.compile(r"|NA|N/A|n/a|NaN|nan|NULL|null|\?|#N/A|#[A-Z/0]+[!?]")
_SPARE_COLUMNS = 64  # room for stray separators at the ends of lines
_FLOAT32_MAX = 2.0**128 - 2.0**103  # from here on, a number rounds to infinity


def read_table(path: Path, label_column: str | None = None, encoding: str | None = None) -> Corpus:
    limits.check_decoded_size(path.stat().st_size)
    sheet = Sheet(path, encoding)
    layout = find_layout(sheet, label_column)
    x, labels, ids = _read_examples(sheet, layout)
    if stray := _find_stray(x, labels, ids):
        line, _ = next(islice(sheet.rows(layout.first_line), stray[0], None))
        raise UserError(f"line {line} {stray[1]}")
    encoded, classes = encode_labels({"train": np.array(labels, object)})
    return Corpus(
        {"train": Part(_as_images(x, layout), encoded["train"])}, classes, _notes(x, layout)
    )


def _read_examples(sheet: Sheet, layout: Layout) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Features, labels and identifiers. pandas finds a fault; the rows say on which line."""
    first, features, label = layout.first_line, layout.features, layout.label
    mark = decimal_mark(sheet.rows(first), [*features, label], sheet.separator)
    width = max(layout.width, len(next(sheet.rows(first))[1])) + _SPARE_COLUMNS
    blank = sorted(set(range(width)) - {label, *features, *layout.identifiers})
    # With decimal commas, pandas would still read the thousand "1.200" as 1.2.
    text = [label, *layout.identifiers, *(features if mark == "," else ())]
    values, ids = bytearray(), []
    labels: list[str] = []
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            for frame in sheet.frames(first, width, text):
                x = _numbers(frame[features], mark)
                if not (np.abs(x) < _FLOAT32_MAX).all() or frame[blank].notna().any(axis=None):
                    raise ValueError("a value is missing or out of place")
                if frame[layout.width - 1].isna().any():  # an empty identifier, or a short row
                    rows = islice(sheet.rows(first), len(labels), len(labels) + len(frame))
                    _check_rows(rows, layout, mark)
                names = {cell: _label(cell, mark) for cell in frame[label].fillna("").unique()}
                labels += [names[cell] for cell in frame[label]]
                values += x.astype(np.float32).tobytes()
                ids.append(frame[layout.identifiers].to_numpy(object))
                limits.check_decoded_size(len(values))
    except UserError:
        raise
    except (ValueError, pd.errors.ParserWarning) as error:
        _check_rows(islice(sheet.rows(first), len(labels), None), layout, mark)
        reason = str(error).strip()
        raise UserError(f"it is not a regular table ({reason}). Save it again as CSV.") from None
    return np.frombuffer(values, np.float32).reshape(len(labels), -1), labels, np.concatenate(ids)


def _numbers(frame: pd.DataFrame, mark: str) -> np.ndarray:
    text = frame.select_dtypes(exclude="number")
    parsed = text.map(lambda cell: parse_number(cell, mark), na_action="ignore").astype(float)
    return pd.concat([frame.drop(columns=text.columns), parsed], axis=1)[frame.columns].to_numpy(
        float
    )


def _label(cell: str, mark: str) -> str:
    if _MISSING.fullmatch(cell):
        raise ValueError(f"has no label ({cell!r}). Fill it in, or remove that line.")
    if "\n" in cell:
        raise ValueError("runs over several lines. Close the quote that opens there.")
    value = parse_number(cell, mark)
    if value is None or cell.isalpha() or abs(value) >= 2**53:
        return cell
    if not value.is_integer():
        raise ValueError(
            f"holds {cell!r}. A label must be a name or a whole number. Correct that line, or "
            "choose another column with --label-column."
        )
    return str(int(value))


def _check_rows(rows: Iterable[Row], layout: Layout, mark: str) -> None:
    used = {layout.label, *layout.features, *layout.identifiers}
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        if len(cells) < layout.width or any(c for i, c in enumerate(cells) if i not in used):
            raise UserError(
                f"line {line} has {len(cells)} cells, which do not match the table's "
                f"{layout.width} columns. Correct or remove that line."
            )
        for i in layout.features:
            value = parse_number(cells[i], mark)
            if value is None or abs(value) >= _FLOAT32_MAX:
                where = f"line {line}, {layout.describe(i)}"
                if not cells[i]:
                    raise UserError(f"{where} is empty. Fill it in, or remove that line.")
                raise UserError(
                    f"{where} holds {cells[i][:40]!r}, which is not a float32 number with '{mark}' "
                    "as its decimal mark. Write a number there, or remove that line or column."
                )
        try:
            _label(cells[layout.label], mark)
        except ValueError as error:
            raise UserError(f"line {line}, {layout.describe(layout.label)} {error}") from None


def _find_stray(x: np.ndarray, labels: list[str], ids: np.ndarray) -> tuple[int, str] | None:
    """A row that would otherwise pass for an example, and what is wrong with it."""
    counts, last = Counter(labels), len(labels) - 1
    lone = [row for row, label in enumerate(labels) if counts[label] == 1]
    # Among identifiers that are words, "Total Recall" is one more.
    numbered = [c for c in ids.T.tolist() if is_number(str(c[0])) or is_number(str(c[last // 2]))]
    captions = [pair for column in numbered for pair in enumerate(column)]
    captions += [(last, cell) for cell in ids[last] if _SUMMARY.fullmatch(str(cell))]
    captions += [
        (row, y) for row, y in enumerate(labels) if counts[y] == 1 or y[:3].lower() == "sub"
    ]
    for row, cell in captions:
        if _TOTAL.fullmatch(str(cell)) or (row == last and _SUMMARY.fullmatch(str(cell))):
            return row, f"is a summary ({cell!r}). Remove it."
    # In any language, and with no caption at all, a total is half of its column's sum.
    half = x.sum(0, np.float64) / 2
    for row in lone if len(x) > 4 else ():
        if (np.isclose(x[row], half, rtol=1e-4, atol=0) & (half != 0)).mean() > 0.5:
            return row, "is a summary (the total of the other lines). Remove it."
    words = [label for label in counts if not is_number(label)]
    if words and sum(counts[word] for word in words) <= max(1, len(labels) // 100):
        return labels.index(words[0]), (
            f"has the label {words[0]!r}, and nearly all others are numbers. Give it a number, "
            "or remove that line."
        )
    return None


def _as_images(x: np.ndarray, layout: Layout) -> np.ndarray:
    side = math.isqrt(x.shape[1])
    in_range = x.min() >= 0 and x.max() <= 255
    pixels = x.astype(np.uint8) if in_range else x
    is_bytes = in_range and np.array_equal(pixels, x)
    if (layout.pixels and side**2 == x.shape[1]) or (is_bytes and x.shape[1] == MNIST_PIXELS):
        return (pixels if is_bytes else x).reshape(-1, 1, side, side)
    return x


def _notes(x: np.ndarray, layout: Layout) -> tuple[str, ...]:
    def names(columns: Iterable[int]) -> str:
        return listed([layout.name(i) for i in columns])

    steps = np.flatnonzero(x[-1] - x[0].astype(float) == len(x) - 1)
    counters = [layout.features[i] for i in steps if (np.diff(x[:, i]) == 1).all()]
    notes = {
        "Label": layout.describe(layout.label),
        "Features": names(layout.features),
        "Kept as features, though they count the rows": names(counters),
        "Left out, as row numbers or identifiers": ", ".join(
            map(layout.describe, layout.identifiers)
        ),
        "Left out, as titles": layout.titles and f"line {listed(layout.titles)}",
    }
    return tuple(f"{topic}: {text}" for topic, text in notes.items() if text)
