"""The IDX format of MNIST and Fashion-MNIST."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from lrpilot.data.parts import Corpus, Part
from lrpilot.errors import UserError

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

# The two data sets use the same file names. Their first training labels tell them apart.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2): "fashion-mnist",
}


def parse_idx(data: bytes, name: str, dimensions: int) -> np.ndarray:
    """An array of unsigned bytes: labels have 1 dimension, and images 3."""
    start = 4 + 4 * dimensions
    if data[:4] != bytes([0, 0, 8, dimensions]) or len(data) < start:
        kind = "labels" if dimensions == 1 else "images"
        raise UserError(f"{name} is not an IDX file of {kind}. Fetch it again.")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if len(data) - start != math.prod(shape) or 0 in shape:
        raise UserError(
            f"{name} is damaged: its header gives the shape {shape}, and "
            f"{len(data) - start:,} bytes follow. Fetch it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


@dataclass(frozen=True)
class IdxEdition:
    dataset: str
    classes: tuple[str, ...]
    files: tuple[str, ...] = (
        "train-images-idx3-ubyte",
        "train-labels-idx1-ubyte",
        "t10k-images-idx3-ubyte",
        "t10k-labels-idx1-ubyte",
    )

    def decode(self, contents: dict[str, bytes], _encoding: str | None = None) -> Corpus:
        parts = {}
        for part, (images, labels) in [("train", self.files[:2]), ("test", self.files[2:])]:
            x, y = parse_idx(contents[images], images, 3), parse_idx(contents[labels], labels, 1)
            if x.shape != (len(y), 28, 28) or y.max() >= len(self.classes):
                raise UserError(
                    f"{images} has the shape {x.shape}, and {labels} has {len(y):,} labels up to "
                    f"{y.max()}. Each 28x28 image needs one label from 0 to 9. Fetch them again."
                )
            parts[part] = Part(x[:, None], y)
        actual = _FIRST_LABELS.get(tuple(parts["train"].y[:8].tolist()), self.dataset)
        if actual != self.dataset:
            raise UserError(
                f"the files that were found are those of '{actual}'. Ask for that data set, or "
                f"move them into a folder named {actual}."
            )
        return Corpus(parts, self.classes)
