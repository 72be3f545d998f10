"""Folders of images with one sub-folder a class, perhaps inside train, val and test parts."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lrpilot.data import limits
from lrpilot.data.cache import stamp_of
from lrpilot.data.labels import encode_labels
from lrpilot.data.part_names import folder_roles
from lrpilot.data.parts import Corpus, Part, Source
from lrpilot.data.text import as_name, listed
from lrpilot.errors import UserError

DEFAULT_MAX_SIDE = 128
_NOTICE_FROM = 2000  # images; fewer are decoded before anyone wonders about the silence

_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgnp]m"
    r"|hei[cf]|avif|jxl|jp2|svg|psd|dcm|dng|cr[23]|nef|arw)$",  # refused by name, never skipped
    re.IGNORECASE,
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_NO_IMAGES = "Left out, as folders with no images"
_HELD_OUT = {"test", "testing", "val", "validation"}
_LAYOUT = "Put each image in CLASS/, or in train/CLASS/, val/CLASS/ or test/CLASS/."

Listing = dict[tuple[str, ...], list[str]]  # the images of each folder, by its path from the root


def tree_source(root: Path, encoding: str | None = None) -> Source:
    side = os.environ.get("LRPILOT_MAX_IMAGE_SIDE") or str(DEFAULT_MAX_SIDE)
    if not side.isdecimal() or int(side) < 1:
        raise UserError(f"LRPILOT_MAX_IMAGE_SIDE must be a number of pixels, not '{side}'.")
    listing: Listing = {}
    skipped: list[str] = []
    count = 0
    for folder, images in _walk(root, (), frozenset(), skipped):
        listing.setdefault(folder, []).extend(images)  # two spellings of a name may meet
        count += len(images)
        if count > limits.MAX_IMAGES:
            raise UserError(f"it has over {limits.MAX_IMAGES:,} images. Use a sample.")
    if not listing:
        raise UserError(
            f"there are no images in {root}. {_LAYOUT} For an .npz or a .csv, give the file's "
            "path; for a named data set, give the name, and this folder as --data-dir."
        )
    stamp = stamp_of(path for images in listing.values() for path in images)
    left_out = [path[len(str(root)) + 1 :] for path in skipped]
    empty = listed([path for path in left_out if path.endswith("/")])
    other = listed([path for path in left_out if not path.endswith("/")], 3)
    notes = {_NO_IMAGES: empty, "Left out, as files that are not images": other}

    def read() -> Corpus:
        try:
            return replace(_read(_by_part(listing, root.name), int(side), encoding), notes=notes)
        except UserError as error:  # a folder that seems to be there may be the cause
            raise UserError(f"{error} {_NO_IMAGES}: {empty}." if empty else str(error)) from None

    return Source(f"{root}\0side {side}", f"{stamp} {notes}", read)


def _walk(
    folder: Path, names: tuple[str, ...], ancestors: frozenset[Path], skipped: list[str]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The images of each folder. Other files go to `skipped`, and folders with none, as "a/"."""
    if (real := folder.resolve()) in ancestors:
        raise UserError(f"{folder} links to a folder that contains it. Remove the link.")
    with os.scandir(folder) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    images = []
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir():
            inside, before, empty = (*names, as_name(entry.name)), len(skipped), True
            for found in _walk(Path(entry.path), inside, ancestors | {real}, skipped):
                empty = False
                yield found
            if empty:
                skipped[before:] = [f"{entry.path}/"]
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
        elif _SUFFIX.search(entry.name) and entry.is_file():
            images.append(entry.path)
        else:
            skipped.append(entry.path)
    if images:
        yield names, images


def _read(found: dict[str, Listing], side: int, encoding: str | None) -> Corpus:
    from lrpilot.data.images import decode_images

    files = {part: _by_class(inside, encoding) for part, inside in found.items()}
    trained = {name for name, _ in files["train"]}
    spelling = {name.casefold(): name for name in trained}  # test/Cat is train/cat
    names = {
        part: np.array([n if n in trained else spelling.get(n.casefold(), n) for n, _ in pairs])
        for part, pairs in files.items()
    }
    labels, classes = encode_labels(names)
    # By label alone: the system's spelling of names must not matter.
    paths = [files[part][i][1] for part, y in labels.items() for i in np.argsort(y, kind="stable")]
    if len(paths) >= _NOTICE_FROM:
        print(f"Decoding {len(paths):,} images. Later runs read the cache.", file=sys.stderr)
    pieces = np.split(decode_images(paths, side), np.cumsum([*map(len, labels.values())])[:-1])
    parts = {part: Part(x, np.sort(labels[part])) for part, x in zip(labels, pieces, strict=True)}
    return Corpus(parts, classes)


def _check_classes_are_not_parts(listing: Listing) -> None:
    """trn/cat, trn/dog, tst/cat and tst/dog look just like cat/day, cat/night, dog/day..."""
    tops = _by_top_folder(listing)
    inner = [{"/".join(names).casefold() for names in inside} for inside in tops.values()]
    repeats = Counter(name for names in inner for name in names)
    # Beside them, a folder with no sub-folders may be an unlabelled test part.
    divided = [names for names in inner if len(names) > 1 and "" not in names]
    doubt = next((n for n in divided if {""} in inner or any(repeats[k] > 1 for k in n)), None)
    if doubt or _HELD_OUT & {top.lower() for top in tops}:
        raise UserError(
            f"its folders {listed(list(tops))} could be classes or parts"
            + (f", with the classes {listed(sorted(doubt))} inside" if doubt else "")
            + f". If they are classes, move them all into a folder named train. If not: {_LAYOUT}"
        )


def _unwrap(listing: Listing) -> Listing:
    """Step into a lone folder, such as unpacking an archive leaves, unless it is a class."""
    while len({names[:1] for names in listing}) == 1 and all(len(n) > 1 for n in listing):
        listing = {names[1:]: images for names, images in listing.items()}
    return listing


def _by_part(listing: Listing, root: str) -> dict[str, Listing]:
    path, listing = (root, *next(iter(listing))), _unwrap(listing)
    holder = path[-1 - len(next(iter(listing)))]  # the last folder that was stepped into
    tops = _by_top_folder(listing)
    roles = folder_roles(tops)
    # A folder of images named "train" beside "bus" and "car" is a class.
    has_classes = any(roles[top] and any(inside) for top, inside in tops.items())
    if not has_classes and not all(roles.values()):
        if holder.lower() != "train":
            _check_classes_are_not_parts(listing)
        return {"train": listing}

    parts: dict[str, Listing] = {}
    for top, role in roles.items():
        if role is None or role in parts:
            raise UserError(
                f"among the folders {', '.join(tops)}, it is unclear what '{top}' is. Keep one "
                "each of train, val and test here, or give the path of the training folder."
            )
        parts[role] = _unwrap(tops[top])
    if "train" not in parts:
        raise UserError(f"there is no train folder beside {', '.join(tops)}. {_LAYOUT}")
    return parts


def _by_top_folder(listing: Listing) -> dict[str, Listing]:
    tops: dict[str, Listing] = {}
    for names, images in listing.items():
        if not names:
            raise UserError(
                f"{images[0]} is in no class folder, so it has no label. {_LAYOUT} "
                "Move unlabelled images out."
            )
        tops.setdefault(names[0], {})[names[1:]] = images
    return tops


def _by_class(listing: Listing, encoding: str | None) -> list[tuple[str, str]]:
    pairs = []
    for name, inside in _by_top_folder(listing).items():
        # A zip from Windows leaves names in its code page, which Python keeps as escaped bytes.
        text = as_name(name.encode(errors="surrogateescape"), encoding)
        pairs += [(text, path) for paths in inside.values() for path in paths]
    return pairs
