"""Labels as people store them, turned into class indices."""

import math
import re
import unicodedata

import numpy as np

from lrpilot.data import limits
from lrpilot.data.text import as_name
from lrpilot.errors import UserError


def encode_labels(
    labels: dict[str, np.ndarray], encoding: str | None = None
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Each part's class indices, and the names of the classes, which "train" defines."""
    coded = {part: _names_and_codes(y, part, encoding) for part, y in labels.items()}
    classes = tuple(sorted(set(coded["train"][0]), key=_place))
    _check_classes(classes, len(labels["train"]))
    index = {name: i for i, name in enumerate(classes)}
    encoded = {}
    for part, (names, codes) in coded.items():
        if unseen := [name for name in names if name not in index]:
            raise UserError(
                f"the {part} part has the label '{unseen[0]}', which no training example has. "
                "Write the labels of all parts in the same way, or remove those examples."
            )
        encoded[part] = np.array([index[name] for name in names], np.int64)[codes]
    return encoded, classes


def _place(name: str) -> tuple[float, str, str]:
    """Whole numbers by value, then text; in the same order on every system and locale."""
    return int(name) if re.fullmatch(r"-?[0-9]{1,20}", name) else math.inf, name.casefold(), name


def _check_classes(classes: tuple[str, ...], examples: int) -> None:
    if len(classes) < 2:
        raise UserError(f"its only class is '{classes[0]}'. Classification needs at least two.")
    if len(classes) > min(limits.MAX_CLASSES, max(20, examples // 2)):
        raise UserError(
            f"it has {len(classes):,} classes for {examples:,} training examples, so its labels "
            "look like identifiers or measurements. Label each example with one of at most "
            f"{limits.MAX_CLASSES:,} classes, with at least two examples a class on average."
        )
    seen: dict[str, str] = {}
    for name in classes:
        key = unicodedata.normalize("NFKC", name).rstrip(".,;:") or name
        key = key.casefold() if len(key) > 1 else key  # in handwriting, "a" and "A" are two classes
        if (other := seen.setdefault(key, name)) != name:
            raise UserError(
                f"the labels {other!r} and {name!r} differ only in case, width or a final stop. "
                "Spell them alike if they are one class, or rename one."
            )


def _names_and_codes(
    y: np.ndarray, part: str, encoding: str | None
) -> tuple[list[str], np.ndarray]:
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf":
        if (bad := np.flatnonzero(((y == 1).sum(1) != 1) | ((y != 0).sum(1) != 1))).size:
            raise UserError(
                f"row {bad[0]} of the {part} labels is not one-hot. Give each example one class."
            )
        y = y.argmax(1)
    if y.size != len(y):
        raise UserError(f"the {part} labels have the shape {y.shape}. Give one label an example.")
    values, codes = np.unique(y.ravel(), return_inverse=True)
    return [_name(value, part, encoding) for value in values.tolist()], codes


def _name(value: object, part: str, encoding: str | None) -> str:
    if isinstance(value, str | bytes) and (name := as_name(value, encoding)):
        return name
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    raise UserError(
        f"the {part} labels include {value!r}, which is not a class. "
        "Label every example with a name or a whole number."
    )
