"""The IDX format of MNIST and Fashion-MNIST."""

import math
import struct

import numpy as np

from lrpilot.errors import UserError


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
