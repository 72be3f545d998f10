"""Image files of any size and mode, decoded into one array."""

import re
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from tqdm import tqdm

from lrpilot.data import limits
from lrpilot.errors import UserError

# Chosen by content, whatever the file's name. Pillow's full list has EPS, which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "I", "F")  # prefixes: "LA" and "I;16" are grey too
_DEPTHS = (8, 10, 12, 14, 16)  # the bits that cameras and scanners use of a 16-bit file


def decode_images(paths: Sequence[str], max_side: int) -> np.ndarray:
    """uint8 [N, C, H, W], upright, with one channel if no image has colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    mode, deep = "L", []
    for path in _progress(paths, "Measuring"):
        with _opened(path) as image:
            if image.mode.startswith("I") or _is_deep_colour(image):
                deep.append(path)
            sizes[_upright_size(image)] += 1
            if image.mode == "LAB" or not image.mode.startswith(_GREY_MODES):
                mode = "RGB"
    width, height = _common_size(sizes, max_side)
    shape = (len(paths), len(mode), height, width)
    limits.check_decoded_size(int(np.prod(shape)), "Lower LRPILOT_MAX_IMAGE_SIDE, or use a sample.")

    white = _white(deep)
    x = np.empty(shape, np.uint8)
    for i, path in enumerate(_progress(paths, "Decoding")):
        with _opened(path) as image:
            pixels = _pixels(
                _eight_bits(image, path, white, max(width, height)), mode, (width, height)
            )
        x[i] = np.atleast_3d(pixels).transpose(2, 0, 1)
    if mode == "RGB" and all((image == image[0]).all() for image in x):
        return x[:, :1]
    return x


def _progress(paths: Sequence[str], doing: str) -> Iterable[str]:
    return tqdm(paths, doing, unit=" images", delay=1, leave=False, disable=None)


@contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd metadata; Pillow still refuses pixel bombs
            # Given a path, Pillow maps a raw TIFF into memory and scrambles it if it is rotated.
            with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
                yield image
    except (MemoryError, PermissionError, UserError):
        raise
    except Exception as error:  # decoders raise many types on damaged files
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is damaged, or is none of {', '.join(_FORMATS)}" if unknown else error
        raise UserError(f"cannot read the image {path} ({reason}). Replace or remove it.") from None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow has already swapped a TIFF's sides.
    turn = None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    return (image.height, image.width) if turn in range(5, 9) else image.size


def _common_size(sizes: Counter[tuple[int, int]], max_side: int) -> tuple[int, int]:
    width, height = (statistics.median_high(s) for s in zip(*sizes.elements(), strict=True))
    scale = min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Ask before anything loads the image, as reading a PNG's EXIF does."""
    return any(re.search("RGB[AX]?;16[BLN]", str(tile.args)) for tile in image.tile[:1])


def _white(paths: list[str]) -> int:
    """The top of the range that 16-bit images use. One for all keeps dark images dark."""
    peak = 0
    for path in _progress(paths, "Measuring depth"):
        with _opened(path) as image:
            values = np.asarray(image)  # of colour, Pillow keeps only the high bytes
        peak = max(
            peak, int(values.max()) if values.ndim == 2 else 256 * int(values[..., :3].max())
        )
        if peak >= 2 ** _DEPTHS[-2]:
            break
    return next((2**bits for bits in _DEPTHS if peak < 2**bits), 2**16) - 1


def _low_bytes(path: str) -> np.ndarray:
    """Of a 16-bit colour image: Pillow takes them for the high ones if told the other order."""
    with _opened(path) as image:
        for i, tile in enumerate(image.tile):
            layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
            image.tile[i] = tile._replace(args=(layout[:-1] + "LB"[little], *rest))
        return np.asarray(ImageOps.exif_transpose(image))


def _eight_bits(image: ImageFile.ImageFile, path: str, white: int, side: int) -> Image.Image:
    """Upright, and scaled from a greater depth, which Pillow's own conversion clips at 255."""
    needs_low_bytes = white < 65535 and _is_deep_colour(image)
    image.draft(None, (2 * side, 2 * side))  # JPEG decodes a photograph faster at 1/2 to 1/8 size
    ImageOps.exif_transpose(image, in_place=True)
    if needs_low_bytes:
        # Alpha may use all 16 bits.
        values = np.minimum(np.asarray(image, np.uint16) * 256 + _low_bytes(path), white)
    elif image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else white
    else:
        return image
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values lie outside 0 to {white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _pixels(image: Image.Image, mode: str, size: tuple[int, int]) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    return np.asarray(image)
