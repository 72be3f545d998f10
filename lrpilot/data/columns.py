"""What a table's columns are for, judged by their names and their first cells."""

import re

from lrpilot.data.numerals import is_number, whole_numbers
from lrpilot.data.part_names import words_of
from lrpilot.data.text import as_name, listed
from lrpilot.errors import UserError

Columns = dict[int, list[str]]  # the first cells of each column, by its place

LABEL_NAMES = {"label", "labels", "target", "outcome", "species", "class", "category"}
_ALSO_FEATURES = {"class", "category"}  # of a ticket, of a product
# Too unsure to be taken for the label, but they cast doubt on a column that is.
_OUTCOME = re.compile(
    r"y|(is_?)?(surviv(ed|al)|churn(ed)?|default(ed)?|died|fraud|spam|diagnosis|result|response"
    r"|approved|passed|purchased|clicked|success|output)"
)
_ROW_NUMBER = re.compile(r"id|unnamed: [\d.]+")
_COUNTER = re.compile(r".*(id|idx|index|no|nr|num|number|row)\.?|level_0")
MNIST_PIXELS = 28 * 28


def is_identifier(name: str, cells: list[str], leftmost: bool) -> bool:
    """Such a column would give away the label of a table that is sorted by class."""
    key, numbers = name.lower(), whole_numbers(cells)
    if _ROW_NUMBER.fullmatch(key) or (leftmost and key in ("", "#", "index", "row")):
        return True
    if key in ("", "#", "index", "level_0") or {"id", "uid", "uuid"} & set(words_of(name)):
        # With repeats it is a category, such as store_id. A closing total may have none.
        named = [cell for cell in cells if cell]
        return len(set(named)) == len(named) and (bool(numbers) or _is_text(named))
    counts = numbers == list(range(numbers[0], numbers[0] + len(numbers))) if numbers else False
    return counts and bool(_COUNTER.fullmatch(key))


def chosen_label(names: list[str], columns: Columns, wanted: str) -> int:
    """The column of that name, or else of that number from 1."""
    for spelling in (as_name, lambda name: as_name(name).lstrip("# ").casefold()):
        matches = [i for i in columns if names and spelling(names[i]) == spelling(wanted)]
        if len(matches) == 1:
            return matches[0]
    if re.fullmatch("[0-9]{1,9}", wanted) and int(wanted) - 1 in columns:
        return int(wanted) - 1
    problem = (
        f"{len(matches) or 'none'} of its columns ({_shown(names, columns)}) are named {wanted!r}"
    )
    raise _question(problem if names else f"the table has no header or column {wanted!r}", names)


def find_label(names: list[str], columns: Columns) -> int:
    keys = {i: names[i].lower() if names else "" for i in columns}
    found = _candidates(keys, columns, bool(names))
    if not found:
        problem = f"it is unclear which column ({_shown(names, columns)}) is the label"
        raise _question(problem if names else "the table has no header", names)
    if len(found) == 1:
        found = sorted({*found, *_rivals(found[0], keys, columns)})
    if len(found) > 1:
        raise UserError(
            f"the columns {listed([names[i] for i in found[:-1]])} and {names[found[-1]]!r} could "
            "each be the label. Choose one with --label-column."
        )
    return found[0]


def _candidates(keys: dict[int, str], columns: Columns, has_header: bool) -> list[int]:
    for words in ({"label", "labels"}, LABEL_NAMES):
        if named := [i for i in columns if keys[i] in words]:
            return named
    first, last = min(columns, default=0), max(columns, default=0)
    text = [i for i, cells in columns.items() if _is_text(cells)]
    if text:
        return text if len(text) == 1 and (text == [last] or not has_header) else []
    if not has_header and len(columns) == 1 + MNIST_PIXELS:
        ends = [i for i in (first, last) if len(set(columns[i])) > 1]
        return ends if len(ends) == 1 else []  # an MNIST corner is blank, and its labels vary
    return [last] if keys.get(last) == "y" and "x" not in keys.values() else []


def _rivals(label: int, keys: dict[int, str], columns: Columns) -> list[int]:
    """The other columns of a few classes that, by name or by place, have as good a claim."""
    key, first, last = keys[label], min(columns), max(columns)
    if key in ("label", "labels"):
        rivals = [i for i in columns if keys[i] == "target"]
    elif key in ("target", "outcome"):
        rivals = [i for i in columns if keys[i] == "y"]
    else:
        rivals = [i for i in columns if _OUTCOME.fullmatch(keys[i])]
    if key in _ALSO_FEATURES and label != last:
        others = list(columns) if label != first else [] if _is_text(columns[label]) else [last]
        rivals += [i for i in others if not keys[i][-1:].isdigit()]  # pixel783 is one of a series
    coordinates = "x" in keys.values()
    return [i for i in rivals if _is_classes(columns[i]) and not (coordinates and keys[i] == "y")]


def _is_text(cells: list[str]) -> bool:
    return all(cells) and not any(map(is_number, cells))


def _is_classes(cells: list[str]) -> bool:
    few = 2 <= len(set(cells)) <= min(20, max(2, len(cells) // 2))
    # A table that is sorted by class may show only one in its first rows.
    few |= len(set(cells)) == 1 and len(cells) > 100
    return few and (_is_text(cells) or len(whole_numbers(cells)) == len(cells))


def _shown(names: list[str], columns: Columns) -> str:
    used = [names[i] for i in columns if names]
    return ", ".join(used[:8] + ["..."] * (len(used) > 8))


def _question(problem: str, names: list[str]) -> UserError:
    choice = "name, or its number" if names else "number"
    return UserError(f"{problem}. Give --label-column the label column's {choice} from 1.")
