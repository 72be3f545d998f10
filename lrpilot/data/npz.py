"""NumPy archives, under the key names and in the layouts that people use."""

import math
import re
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np

from lrpilot.data import limits
from lrpilot.data.archives import reading
from lrpilot.data.labels import encode_labels
from lrpilot.data.part_names import PART_WORDS, role_of_eval
from lrpilot.data.parts import Corpus, Part
from lrpilot.data.text import as_name, listed
from lrpilot.data.unpickle import as_array, load_plain
from lrpilot.errors import UserError

_ROLES = ("x|images?|imgs?|data|features?|inputs?", "y|labels?|targets?")
_CLASS_KEYS = ("classes", "classnames", "labelnames", "targetnames")
_CURE = "Save it with np.savez(path, x=examples, y=labels), or x_train, y_train, x_test and y_test."


def read_npz(path: Path, encoding: str | None = None) -> Corpus:
    if not zipfile.is_zipfile(path):
        path.open("rb").close()  # is_zipfile hides a lack of permission
        raise UserError(f"the file is cut short, or is not an .npz. {_CURE}")
    with reading(path), zipfile.ZipFile(path) as archive:
        limits.check_decoded_size(sum(entry.file_size for entry in archive.infolist()))
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        pairs, inputs, labels = _pair_keys(keys), {}, {}
        for part, (x_key, y_key) in pairs.items():
            x, y = _read_array(archive, x_key), _read_array(archive, y_key)
            if not x.ndim or not x.size or x.shape[:1] != y.shape[:1]:
                raise UserError(
                    f"'{x_key}' has the shape {x.shape} and '{y_key}' has {y.shape}. Both need "
                    "one entry for each example along their first axis."
                )
            inputs[part], labels[part] = _channels_first(x, x_key), y
        names_key = next((key for key in keys if _bare(key) in _CLASS_KEYS), None)
        names = _read_array(archive, names_key) if names_key else np.empty(0, str)

    if len({x.shape[1:] for x in inputs.values()}) > 1:
        shapes = ", ".join(f"{part} {x.shape[1:]}" for part, x in inputs.items())
        raise UserError(f"the parts' examples differ in shape: {shapes}. Make them alike.")
    encoded, classes = encode_labels(labels, encoding)
    parts = {part: Part(x, encoded[part]) for part, x in _convert(inputs).items()}
    used = [key for pair in pairs.values() for key in pair]
    # The archive's own class names apply if the labels count through them from 0 or from 1.
    counts = [tuple(str(i + base) for i in range(names.size)) for base in (0, 1)]
    if names_key and names.dtype.kind in "SU" and classes in counts:
        classes = tuple(as_name(name, encoding) for name in names.ravel().tolist())
        used.append(names_key)
    arrays = "; ".join(f"{listed(pair)} as {part}" for part, pair in pairs.items())
    unused = listed([key for key in keys if key not in used])
    return Corpus(parts, classes, {"Arrays": arrays, "Left out": unused})


def _bare(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.lower())


def _pair_keys(keys: list[str]) -> dict[str, tuple[str, str]]:
    if sorted(keys) == ["arr_0", "arr_1"]:
        return {"train": ("arr_0", "arr_1")}
    pairs: dict[str, tuple[str, str]] = {}
    for part, word in PART_WORDS.items():
        if part == "eval" and (part := role_of_eval(pairs)) in pairs:
            continue
        affix = f"(?:(?:{word})(?:set|data|split)?)" + "?" * (part == "train")
        x, y = (
            [k for k in keys if re.fullmatch(f"{affix}(?:{role})|(?:{role}){affix}", _bare(k))]
            for role in _ROLES
        )
        if len(x) == len(y) == 1:
            pairs[part] = (x[0], y[0])
        elif x or y or part == "train":
            raise UserError(
                f"its keys are {keys}, of which {x or 'none'} could be the {part} examples and "
                f"{y or 'none'} their labels; there must be one of each. {_CURE}"
            )
    return pairs


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    """As np.load does, but it checks the header's claim first and unpickles only plain values."""
    with archive.open(f"{key}.npy") as file:
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            limits.check_decoded_size(math.prod(shape) * dtype.itemsize)
            if dtype.hasobject:
                return as_array(load_plain(file.read(), f"'{key}'"), f"'{key}'")
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):  # zipfile checks a member's sum only on reaching its end
                raise ValueError("it is longer than its header says")
            return array
        except UserError:
            raise
        except (ValueError, SyntaxError, TokenError) as error:
            raise UserError(f"'{key}' is damaged ({error}). Save the file again.") from None


def _channels_first(x: np.ndarray, key: str) -> np.ndarray:
    if x.dtype.kind not in "biuf" or x.ndim > 4:
        raise UserError(
            f"'{key}' holds {x.dtype} in the shape {x.shape}. Give numbers in the shape "
            "[N, features], [N, height, width], or that with channels first or last."
        )
    if x.ndim <= 2:
        return x.reshape(len(x), -1)
    if x.ndim == 3:
        return x[:, None]
    first, middle, last = x.shape[1:]
    # Up to four is a count of channels. With more bands than that, the two equal axes are sides.
    is_first, is_last = first <= 4, last <= 4
    if is_first == is_last:
        is_first, is_last = first < middle == last, first == middle > last
    if is_first == is_last:
        raise UserError(
            f"'{key}' has the shape {x.shape}, so its channels could be first or last. "
            "Make the images square, with a side longer than the number of channels."
        )
    return x if is_first else x.transpose(0, 3, 1, 2)


def _convert(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Images as bytes where that loses nothing, and everything else as float32."""
    shape = inputs["train"].shape
    if shape[1:] == (28 * 28,) or len(shape) == 4:
        for scale in (1, 255):
            if all(_is_bytes(x, scale) for x in inputs.values()):
                image = shape[1:] if len(shape) == 4 else (1, 28, 28)
                return {part: _bytes(x, scale).reshape(-1, *image) for part, x in inputs.items()}
    limits.check_decoded_size(sum(4 * x.size for x in inputs.values()))
    with np.errstate(over="ignore"):
        floats = {part: x.astype(np.float32, copy=False) for part, x in inputs.items()}
    for part, x in floats.items():
        if (bad := np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))).size:
            raise UserError(
                f"example {bad[0]} of the {part} part has a value that is NaN, infinite or too "
                "large for float32. Fill it in, or remove the example."
            )
    _check_scales(floats)
    return floats


def _check_scales(inputs: dict[str, np.ndarray]) -> None:
    """By the typical example, since a part may have outliers."""
    sizes = {part: np.abs(x).reshape(len(x), -1).max(1) for part, x in inputs.items()}
    typical = {part: float(np.median(size[size > 0])) for part, size in sizes.items() if size.any()}
    if typical and max(typical.values()) > 50 * min(typical.values()):
        raise UserError(f"the parts' values typically reach {typical}. Scale them all alike.")


def _blocks(x: np.ndarray) -> list[np.ndarray]:
    return np.array_split(x, min(len(x), 1 + x.size // 2**20))


def _is_bytes(x: np.ndarray, scale: int) -> bool:
    if x.dtype == np.uint8:
        return scale == 1
    if not 0 <= x.min() <= x.max() <= 255 / scale:
        return False
    scaled = (block.astype(np.float64) * scale for block in _blocks(x))
    return all(np.allclose(block, np.rint(block), rtol=1e-6, atol=0) for block in scaled)


def _bytes(x: np.ndarray, scale: int) -> np.ndarray:
    if x.dtype.kind != "f" and scale == 1:
        return x.astype(np.uint8, copy=False)
    return np.concatenate([np.rint(block * scale).astype(np.uint8) for block in _blocks(x)])
