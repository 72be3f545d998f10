"""CIFAR-10 and CIFAR-100, in their Python and binary editions."""

from dataclasses import dataclass

import numpy as np

from lrpilot.data.parts import Corpus, Part
from lrpilot.data.text import as_name
from lrpilot.data.unpickle import as_array, load_plain
from lrpilot.errors import UserError

_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class CifarEdition:
    train: tuple[str, ...]
    test: str
    meta: str
    fine: bool  # CIFAR-100 has a coarse label before the one that we use

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, self.meta)

    def decode(self, contents: dict[str, bytes], encoding: str | None = None) -> Corpus:
        if self.meta.endswith(".txt"):
            names = as_name(contents[self.meta], encoding).split()
        else:
            names = self._unpickle(contents, self.meta, "label_names")[0].ravel().tolist()
        classes = tuple(as_name(n, encoding) if isinstance(n, bytes) else str(n) for n in names)
        parts = {}
        for part, files in [("train", self.train), ("test", (self.test,))]:
            x, y = zip(*(self._batch(contents, file, len(classes)) for file in files), strict=True)
            parts[part] = Part(np.concatenate(x).reshape(-1, 3, 32, 32), np.concatenate(y))
        return Corpus(parts, classes)

    def _batch(
        self, contents: dict[str, bytes], file: str, classes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if file.endswith(".bin"):
            width = self.fine + 1 + _PIXELS
            if len(contents[file]) % width:
                raise _damaged(file, f"its size is not a multiple of {width} bytes")
            records = np.frombuffer(contents[file], np.uint8).reshape(-1, width)
            x, y = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
        else:
            x, y = self._unpickle(contents, file, "data", "labels")
        if not y.size or x.dtype != np.uint8 or x.shape != (*y.shape, _PIXELS):
            raise _damaged(file, "it does not hold one 32x32 colour image for each label")
        if y.dtype.kind not in "iu" or y.min() < 0 or y.max() >= classes:
            raise _damaged(file, f"its labels are not among the {classes} that {self.meta} names")
        return x, y

    def _unpickle(self, contents: dict[str, bytes], file: str, *keys: str) -> list[np.ndarray]:
        loaded = load_plain(contents[file], file)
        fields = loaded if isinstance(loaded, dict) else {}
        arrays = []
        for key in keys:
            key = f"fine_{key}" if self.fine and key != "data" else key
            # Copies that were saved again by Python 3 have bytes for keys.
            if (value := fields.get(key, fields.get(key.encode()))) is None:
                raise _damaged(file, f"it has no '{key}'")
            arrays.append(as_array(value, file))
        return arrays


def _damaged(file: str, reason: str) -> UserError:
    return UserError(f"the CIFAR file '{file}' is damaged: {reason}. Fetch it again.")


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
CIFAR10 = (
    CifarEdition(_BATCHES, "test_batch", "batches.meta", fine=False),
    CifarEdition(
        tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt", fine=False
    ),
)
CIFAR100 = (
    CifarEdition(("train",), "test", "meta", fine=True),
    CifarEdition(("train.bin",), "test.bin", "fine_label_names.txt", fine=True),
)
