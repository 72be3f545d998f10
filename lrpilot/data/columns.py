"""What a table's columns are for, judged by their names and their cells."""

import re

import numpy as np

from lrpilot.data.numerals import is_number
from lrpilot.data.part_names import words_of

Columns = dict[int, list[str]]  # the cells of each column, by its place

MNIST_PIXELS = 28 * 28
LABEL_NAMES = {"label", "labels", "target", "outcome", "species", "class", "category"}
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|mean|average):?", re.IGNORECASE)
# Too unsure to be taken for the label, but in first place they cast doubt on a column that is.
_OUTCOME = re.compile(r"(is_?)?(surviv(ed|al)|churn(ed)?|died|fraud|spam|diagnosis)")
_IDENTIFIER = re.compile(r"(.* )?u{0,2}id( no| number)?")
_ROW_NUMBER = re.compile(r"#|index|idx|level_0|row[ _]?(id|no|num|number)?|(s[lr]?\W*)?n[or]\.?")
_INDEX = re.compile(r"|unnamed: 0(\.\d+)?")  # as pandas saves it, and as it reads that back


def named_as_id(name: str) -> bool:
    """With a unit, as in `Id (mA)` or `Current (Id)`, it is a measurement."""
    return bool(_IDENTIFIER.fullmatch(" ".join(words_of(name)))) and name[-1] not in ")]"


def may_identify(name: str) -> bool:
    return named_as_id(name) or any(form.fullmatch(name.lower()) for form in (_ROW_NUMBER, _INDEX))


def is_identifier(name: str, cells: list[str]) -> bool:
    """Whether all the cells bear out such a name."""
    cells = [cell for cell in cells if cell]
    numbers = [int(match[1]) for c in cells if (match := re.fullmatch(r"(\d{1,18})([.,]0)?", c))]
    if len(numbers) < sum(map(is_number, cells)) or (numbers and any(map(TOTAL.fullmatch, cells))):
        return False
    if numbers and _ROW_NUMBER.fullmatch(name.lower()):  # `index` and `NO` can be measured too
        return min(numbers) <= 1 and bool((np.diff(np.sort(numbers)) == 1).all())
    if _INDEX.fullmatch(name.lower()) and 2 * (np.diff(numbers) == 1).sum() > len(cells):
        return True  # after pd.concat, the count starts again
    return len(set(cells)) == len(cells)  # with repeats it is a category, such as store_id


def counts_rows(column: np.ndarray) -> bool:
    """The rows may have been shuffled or thinned out since."""
    measured = 10 <= column.min() <= column.max() <= 100  # as ages and percentages are
    if measured or np.ptp(column) < len(column) / 2 or (column % 1).any():
        return False
    rising = len(column) >= 20 and (np.diff(column) > 0).all()
    return bool(rising or (np.diff(np.sort(column)) == 1).mean() >= 0.8)


def gives_away(column: np.ndarray, y: np.ndarray) -> bool:
    """Whether, in the column's order, the class changes under half as often as by chance."""
    order = np.lexsort((np.random.RandomState(0).rand(len(y)), column))
    by_chance = (len(y) - 1) * (1 - ((np.bincount(y) / len(y)) ** 2).sum())
    return bool(2 * np.count_nonzero(np.diff(y[order])) < by_chance)


def is_text(cells: list[str]) -> bool:
    return any(cells) and not any(map(is_number, cells))


def label_candidates(names: list[str], columns: Columns) -> list[int]:
    """One column if the label is evident. `names` is empty if the table has no header."""
    keys = {i: names[i].lower() if names else "" for i in columns}
    keys = {i: k for i, k in keys.items() if k in LABEL_NAMES or not _is_remarks(k, columns[i])}
    first, last = min(keys, default=0), max(keys, default=0)
    text = [i for i in keys if is_text(columns[i])]
    if {"label", "labels"} & {*keys.values()}:
        return [i for i in keys if keys[i] in ("label", "labels", "target")]
    if not names:  # an MNIST corner is blank, and its labels vary
        ends = [first, last] if len(keys) == 1 + MNIST_PIXELS else []
        return text or [i for i in ends if len(set(columns[i])) > 1]
    found = [i for i in keys if keys[i] in LABEL_NAMES]
    if not found and (text == [last] or (keys.get(last) == "y" and "x" not in keys.values())):
        found = [last]
    if found and _OUTCOME.fullmatch(keys[first]) and keys[found[0]] not in ("target", "outcome"):
        return sorted({first, *found})
    if found and keys[found[0]] in ("class", "category") and found[0] != last:
        # It may be that of a ticket or a product, unless it leads a row of measurements.
        few = len(set(columns[last])) <= min(20, max(2, len(columns[last]) // 2))
        series = keys[last][-1:].isdigit() or text == [first]  # pixel783 is one of a series
        return [] if found[0] != first or (few and not series) else found
    return found


def _is_remarks(key: str, cells: list[str]) -> bool:
    """Text that is no label: it is named so, is mostly empty, or hardly ever repeats."""
    sparse, varied = 2 * cells.count("") > len(cells), len(set(cells)) > max(4, 0.8 * len(cells))
    return is_text(cells) and (sparse or varied or key.rstrip("s") in ("remark", "note", "comment"))
