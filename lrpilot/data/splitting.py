"""Stratified splits that are plain slices, so that processes share one memory-mapped copy."""

import numpy as np

from lrpilot.data.parts import Corpus, Part
from lrpilot.errors import UserError

DEFAULT_VAL_SIZE = 1000
MAX_CARVED_TEST_SIZE = 10_000


def stratified_order(y: np.ndarray) -> np.ndarray:
    """A shuffle in which every long slice has the class shares of the whole.

    One example of each class goes to the very end, so cutting from the front loses no class.
    """
    rng = np.random.RandomState(0)  # unlike Generator's, this stream is frozen across versions
    shuffled = rng.permutation(len(y))
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    counts = np.bincount(y)
    sizes = np.repeat(counts, counts)
    ranks = np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    positions = (ranks + rng.random_sample(len(y))) / sizes + (ranks == sizes - 1)
    return by_class[np.argsort(positions, kind="stable")]


def shuffle(corpus: Corpus) -> dict[str, Part]:
    """Each part, in stratified order."""
    parts = {}
    for name, part in corpus.parts.items():
        order = stratified_order(part.y)
        parts[name] = Part(np.ascontiguousarray(part.x[order]), part.y[order].astype(np.int64))
    return parts


def split(parts: dict[str, Part], val_size: int | None) -> tuple[Part, Part, Part]:
    """Train, validation and test, from shuffled parts. Missing ones are cut from "train"."""
    train, val, test = parts["train"], parts.get("val"), parts.get("test")
    if test is None:
        test, train = _carve(train, _fifth(train, MAX_CARVED_TEST_SIZE))
    most = _spare(train) if val is None else len(val.y)
    if val_size is not None and val_size > most:
        source = "training examples can be spared" if val is None else "examples are for validation"
        raise UserError(f"val_size is {val_size}, but only {most} {source}. Lower it, or omit it.")
    if val is None:
        val, train = _carve(train, val_size or _fifth(train, DEFAULT_VAL_SIZE))
    return train, Part(val.x[:val_size], val.y[:val_size]), test


def _spare(part: Part) -> int:
    """Every class keeps one example."""
    return len(part.y) - int(np.count_nonzero(np.bincount(part.y)))


def _fifth(part: Part, at_most: int) -> int:
    if not _spare(part):
        raise UserError(
            "there are too few examples to set validation and test data aside. "
            "Add examples: every class should have at least three."
        )
    return min(max(1, len(part.y) // 5), at_most, _spare(part))


def _carve(part: Part, size: int) -> tuple[Part, Part]:
    return Part(part.x[:size], part.y[:size]), Part(part.x[size:], part.y[size:])


def moments(x: np.ndarray) -> dict[str, np.ndarray]:
    """The mean and standard deviation along axis 1. A constant channel gets a deviation of 1."""
    flat = x.reshape(len(x), x.shape[1], -1)  # [N, C, pixels]
    step = max(1, 2**19 // flat[0].size)  # in blocks, so that no float copy of x is made
    # Measured from the first value, a constant channel's variance is exactly 0, and a large
    # offset does not cancel the digits that matter.
    origin = flat[0, :, :1].astype(np.float64)
    total, squares = np.zeros((2, x.shape[1]))
    for start in range(0, len(x), step):
        block = flat[start : start + step] - origin
        total += block.sum(axis=(0, 2))
        squares += np.einsum("ncp,ncp->c", block, block)
    count = len(x) * flat.shape[2]
    offset = total / count
    std = np.sqrt(np.maximum(squares / count - offset**2, 0)).astype(np.float32)
    if not std.any():
        raise UserError("all training examples are identical. Check how the data was saved.")
    std[std == 0] = 1
    return {"mean": (origin[:, 0] + offset).astype(np.float32), "std": std}
