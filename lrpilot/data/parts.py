"""What readers return, and what callers get."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Part:
    """Examples and their labels."""

    x: np.ndarray  # uint8 or float32 [N, C, H, W], or float32 [N, F]; C-contiguous and writable
    y: np.ndarray  # int64 [N], in 0..classes-1


@dataclass(frozen=True)
class Splits:
    """A data set that is ready to train on."""

    name: str
    train: Part
    val: Part
    test: Part
    classes: tuple[str, ...]
    mean: np.ndarray  # float32, of train.x in its stored units, one a channel or column
    std: np.ndarray  # likewise, and never 0
    summary: str = ""  # a few lines that say how the files were understood
    stamp: str = ""  # changes when the files do


@dataclass(frozen=True)
class Corpus:
    """A data set as its files divide it: always "train", perhaps "val" and "test"."""

    parts: dict[str, Part]
    classes: tuple[str, ...]
    notes: dict[str, str] = field(default_factory=dict)  # for the summary; empty ones are not shown


@dataclass(frozen=True)
class Source:
    """A data set that has been found, but not read."""

    identity: str  # names its cache entry
    stamp: str  # changes when its files do
    read: Callable[[], Corpus]
