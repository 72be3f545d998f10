"""From a data set's name or path to its splits."""

import os
from pathlib import Path

import numpy as np

from lrpilot.data import mini
from lrpilot.data.cache import Arrays, cached
from lrpilot.data.parts import Part, Source, Splits
from lrpilot.data.splitting import moments, shuffle, split
from lrpilot.errors import UserError

NAMED_DATASETS: tuple[str, ...] = ("fashion-mini",)


def load_splits(
    dataset: str = "fashion-mini",
    data_dir: str | os.PathLike | None = None,
    download: bool = False,
    val_size: int | None = None,
) -> Splits:
    """Load a data set, shuffled and split in the same way on every call.

    Args:
        dataset: one of `NAMED_DATASETS`, or the path of an image tree, an `.npz` or a `.csv`.
        data_dir: where named data sets are looked for and downloaded to; `./data` by default.
        download: fetch a named data set that is not there.
        val_size: validation examples. By default the data's own validation part, or else a
            fifth of the training data, up to 1,000.

    Raises:
        UserError: the data is missing, damaged, ambiguous or too large.
    """
    if val_size is not None and (not isinstance(val_size, int | np.integer) or val_size < 1):
        raise UserError(f"val_size must be a whole number of at least 1, not {val_size!r}.")
    dataset = os.fspath(dataset)
    try:
        source = _find(dataset, Path(data_dir or "data").expanduser(), download)
        arrays = cached(source.identity, source.stamp, lambda: _decode(source))
        parts = {
            name: Part(arrays[f"x_{name}"], arrays[f"y_{name}"])
            for name in ("train", "val", "test")
            if f"x_{name}" in arrays
        }
        train, val, test = split(parts, val_size)
        stats = cached(f"{source.identity}\0{len(train.y)}", source.stamp, lambda: moments(train.x))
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
    return Splits(dataset, train, val, test, classes, stats["mean"], stats["std"])


def _find(dataset: str, data_dir: Path, download: bool) -> Source:
    if dataset == "fashion-mini":
        return mini.source()
    raise UserError(f"choose one of {', '.join(NAMED_DATASETS)}.")


def _decode(source: Source) -> Arrays:
    corpus = source.read()
    arrays = {"classes": np.array(corpus.classes)}
    for name, part in shuffle(corpus).items():
        arrays |= {f"x_{name}": part.x, f"y_{name}": part.y}
    return arrays
