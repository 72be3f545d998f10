"""Image files of any size and mode, decoded into one array."""

import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lrpilot.data import limits
from lrpilot.errors import UserError

# Chosen by content, whatever the file's name. Pillow's full list has EPS, which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "I", "F")  # prefixes: "LA" and "I;16" are grey too


def decode_images(paths: Sequence[str], max_side: int) -> np.ndarray:
    """uint8 [N, C, H, W], upright, with one channel if no image has colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    mode = "L"
    for path in paths:
        with _opened(path) as image:
            sizes[_upright_size(image)] += 1
            if image.mode == "LAB" or not image.mode.startswith(_GREY_MODES):
                mode = "RGB"
    width, height = _common_size(sizes, max_side)
    shape = (len(paths), len(mode), height, width)
    limits.check_decoded_size(int(np.prod(shape)), "Lower LRPILOT_MAX_IMAGE_SIDE, or use a sample.")

    x = np.empty(shape, np.uint8)
    for i, path in enumerate(paths):
        with _opened(path) as image:
            pixels = _pixels(image, mode, (width, height))
        x[i] = np.atleast_3d(pixels).transpose(2, 0, 1)
    if mode == "RGB" and all((image == image[0]).all() for image in x):
        return x[:, :1]
    return x


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd metadata; Pillow still refuses pixel bombs
            # Given a path, Pillow maps a raw TIFF into memory and scrambles it if it is rotated.
            with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
                yield image
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # decoders raise many types on damaged files
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is damaged, or is none of {', '.join(_FORMATS)}" if unknown else error
        raise UserError(f"cannot read the image {path} ({reason}). Replace or remove it.") from None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow has already swapped a TIFF's sides.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in range(
        5, 9
    )
    return (image.height, image.width) if turned else image.size


def _common_size(sizes: Counter[tuple[int, int]], max_side: int) -> tuple[int, int]:
    width, height = (statistics.median_high(s) for s in zip(*sizes.elements(), strict=True))
    scale = min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _pixels(image: Image.Image, mode: str, size: tuple[int, int]) -> np.ndarray:
    image.draft(None, (2 * max(size),) * 2)  # JPEG decodes a photograph faster at 1/2 to 1/8 size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    return np.asarray(image)
