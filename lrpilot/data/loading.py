"""From a data set's name or path to its splits."""

import difflib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from lrpilot.data import mini, named
from lrpilot.data.archives import ARCHIVE_SUFFIXES
from lrpilot.data.cache import Arrays, cached, stamp_of
from lrpilot.data.npz import read_npz
from lrpilot.data.parts import Part, Source, Splits
from lrpilot.data.splitting import moments, shuffle, split
from lrpilot.data.text import listed
from lrpilot.data.tree import tree_source
from lrpilot.errors import UserError

NAMED_DATASETS: tuple[str, ...] = ("fashion-mini", *named.CATALOGUE)
_TABLES = (".csv", ".tsv", ".txt")  # the last is Excel's "Unicode text"
_KINDS = "a folder of images with one sub-folder a class, an .npz or a .csv"

Chosen = str | int | Iterable[str | int] | None


def load_splits(
    dataset: str = "fashion-mini",
    data_dir: str | os.PathLike | None = None,
    download: bool = False,
    val_size: int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    columns: Chosen = None,
    drop_columns: Chosen = None,
) -> Splits:
    """Load a data set, shuffled and split in the same way on every call.

    Args:
        dataset: one of `NAMED_DATASETS`, or the path of an image tree, an `.npz` or a `.csv`.
        data_dir: where named data sets are looked for and downloaded to; `./data` by default.
        download: fetch a named data set that is not there.
        val_size: validation examples. By default the data's own validation part, or else a
            fifth of the training data, up to 1,000.
        label_column: the name of a table's label column, or its number from 1.
        encoding: that of a table (detected by default), or of class names stored as bytes (UTF-8).
        columns: a table's features, as names, numbers from 1 or ranges such as "2-5". By default,
            all but the label and the identifiers.
        drop_columns: those to leave out, given in the same way.

    Raises:
        UserError: the data is missing, damaged, ambiguous or too large.
    """
    if val_size is not None and (not isinstance(val_size, int | np.integer) or val_size < 1):
        raise UserError(f"val_size must be a whole number of at least 1, not {val_size!r}.")
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {encoding!r} is not a text encoding. Give one such as utf-8 or cp1252."
        ) from None
    dataset, column = os.fspath(dataset), None if label_column is None else str(label_column)
    keep, drop = _words(columns), _words(drop_columns)
    chosen = {flag: c for flag, c in [("--columns", keep), ("--drop-columns", drop)] if c}
    try:
        path = Path(dataset).expanduser()
        if path.suffix.lower() in _TABLES and path.is_file():
            from lrpilot.data.table import read_table  # only now: nothing else needs chardet

            read = partial(read_table, path, column, encoding, keep, drop)
            source = Source(str(path.resolve()), stamp_of([path.resolve()]), read)
        else:
            source = _find(dataset, Path(data_dir or "data").expanduser(), download, encoding)
            if idle := ["--label-column"] * (column is not None) + [*chosen]:
                raise UserError(f"only a table has columns. Leave out {' and '.join(idle)}.")
        identity = repr((source.identity, column, encoding, *chosen.items()))
        arrays = cached(identity, source.stamp, lambda: _decode(source))
        parts = {
            name: Part(arrays[f"x_{name}"], arrays[f"y_{name}"])
            for name in ("train", "val", "test")
            if f"x_{name}" in arrays
        }
        train, val, test = split(parts, val_size)
        stats = cached(f"{identity} {len(train.y)}", source.stamp, lambda: moments(train.x))
    except UserError as error:
        raise UserError(f"Data set '{dataset}': {error}") from None
    except OSError as error:
        raise UserError(
            f"Data set '{dataset}': cannot read {error.filename or 'it'} "
            f"({error.strerror or error}). Check the path and its permissions."
        ) from None
    except MemoryError:
        raise UserError(f"Data set '{dataset}' does not fit in memory. Use a sample.") from None
    classes = tuple(arrays["classes"].tolist())
    summary = _summary({"train": train, "val": val, "test": test}, parts, classes)
    summary += arrays["notes"].item()
    return Splits(
        dataset, train, val, test, classes, stats["mean"], stats["std"], summary, source.stamp
    )


def _words(chosen: Chosen) -> list[str]:
    if isinstance(chosen, Iterable) and not isinstance(chosen, str):
        return list(map(str, chosen))
    return [] if chosen is None else [str(chosen)]


def _find(dataset: str, data_dir: Path, download: bool, encoding: str | None) -> Source:
    if dataset == "fashion-mini":
        return mini.source()
    if dataset in named.CATALOGUE:
        return named.source(dataset, data_dir, download, encoding)

    path = Path(dataset).expanduser().resolve()
    if not dataset or not path.exists():
        close = difflib.get_close_matches(dataset.lower(), NAMED_DATASETS, n=1)
        raise UserError(
            f"there is no such name, and no such file or folder in {path.parent}. "
            + (f"Did you mean '{close[0]}'? " if close else "")
            + f"Give one of {', '.join(NAMED_DATASETS)}, or the path of {_KINDS}."
        )
    if path.is_dir():
        return tree_source(path, encoding)
    if dataset.lower().endswith(".npz"):  # as it was given: a link's target may have no suffix
        return Source(str(path), stamp_of([path]), lambda: read_npz(path, encoding))
    if dataset.lower().endswith((*ARCHIVE_SUFFIXES, ".gz")):
        raise UserError(
            "unpack this archive and give the path of its content. For a named data set, give "
            "the name, and the archive's folder as --data-dir."
        )
    raise UserError(f"this kind of file cannot be read. Save the data as {_KINDS}.")


def _decode(source: Source) -> Arrays:
    corpus = source.read()
    notes = "".join(f"\n{topic}: {text}" for topic, text in corpus.notes.items() if text)
    arrays = {"classes": np.array(corpus.classes), "notes": np.array([notes])}
    for name, part in shuffle(corpus).items():
        arrays |= {f"x_{name}": part.x, f"y_{name}": part.y}
    return arrays


def _summary(parts: dict[str, Part], stored: dict[str, Part], classes: tuple[str, ...]) -> str:
    sizes = {name: f"{len(part.y):,} {name}" for name, part in parts.items()}
    for name in ("val", "test"):
        if name not in stored:
            sizes[name] += " (cut from train)"
        elif len(stored[name].y) > len(parts[name].y):
            sizes[name] += f" (of {len(stored[name].y):,})"
    shape = parts["train"].x.shape[1:]
    kind = "images of" if len(shape) > 1 else "rows of length"
    return (
        f"Parts: {', '.join(sizes.values())}; {kind} {'x'.join(map(str, shape))}\n"
        f"{len(classes):,} classes: {listed(classes)}"
    )
