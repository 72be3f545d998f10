"""The shipped sample of Fashion-MNIST, which scripts/make_fashion_mini.py writes."""

import io
import lzma
from pathlib import Path

import numpy as np

from lrpilot.data.cache import stamp_of
from lrpilot.data.idx import FASHION_CLASSES
from lrpilot.data.parts import Corpus, Part, Source

PATH = Path(__file__).with_name("fashion_mini") / "fashion-mini.npz.xz"


def source() -> Source:
    return Source(str(PATH), stamp_of([PATH]), _read)


def _read() -> Corpus:
    with np.load(io.BytesIO(lzma.decompress(PATH.read_bytes()))) as arrays:
        # Stored as [N, W, H]: garments vary less down a column, so this compresses better.
        parts = {
            name: Part(arrays[f"x_{name}"].swapaxes(1, 2)[:, None], arrays[f"y_{name}"])
            for name in ("train", "test")
        }
    return Corpus(parts, FASHION_CLASSES)
