"""Write the sample of Fashion-MNIST that ships in the package.

It takes the first images of each class from the official training and test files, in their
order and unchanged. Debian's package dataset-fashion-mnist installs those in the default folder.
"""

import argparse
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import numpy as np

from lrpilot.data.idx import parse_idx
from lrpilot.data.mini import PATH

MAX_BYTES = 4_000_000
TRAIN_PER_CLASS = 1000  # the largest multiple of 10 that fits
TEST_PER_CLASS = 100
# A pixel is best predicted by the high bits of the one before it, wherever it lies in a word.
FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 6, "lc": 4, "lp": 0, "pb": 0}]


def sample(folder: Path, prefix: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = (
        parse_idx(gzip.decompress((folder / name).read_bytes()), name, dimensions)
        for name, dimensions in [
            (f"{prefix}-images-idx3-ubyte.gz", 3),
            (f"{prefix}-labels-idx1-ubyte.gz", 1),
        ]
    )
    chosen = np.sort(np.concatenate([np.flatnonzero(y == c)[:per_class] for c in range(10)]))
    return np.ascontiguousarray(x[chosen].swapaxes(1, 2)), y[chosen]


def pack(arrays: dict[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:  # a fixed date
                np.save(member, array)
    return lzma.compress(buffer.getvalue(), filters=FILTERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=PATH)
    args = parser.parse_args()
    try:
        x_train, y_train = sample(args.source, "train", TRAIN_PER_CLASS)
        x_test, y_test = sample(args.source, "t10k", TEST_PER_CLASS)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: install dataset-fashion-mnist or give --source")
    data = pack({"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test})
    if len(data) > MAX_BYTES:
        parser.error(f"{len(data):,} bytes is over {MAX_BYTES:,}: lower TRAIN_PER_CLASS")
    args.out.write_bytes(data)
    print(f"{args.out}: {len(y_train):,} + {len(y_test):,} images in {len(data):,} bytes")


if __name__ == "__main__":
    main()
