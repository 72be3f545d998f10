"""Folders of images with one sub-folder a class, perhaps inside train, val and test parts."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lrpilot.data import limits
from lrpilot.data.cache import stamp_of
from lrpilot.data.labels import check_classes, clean_name, sort_classes
from lrpilot.data.parts import Corpus, Part, Source
from lrpilot.errors import UserError

DEFAULT_MAX_SIDE = 128
_NOTICE_FROM = 2000  # images; fewer are decoded before anyone wonders about the silence

_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgnp]m"
    r"|hei[cf]|avif|jxl|jp2|svg|psd|dcm|dng|cr[23]|nef|arw)$",  # refused by name, never skipped
    re.IGNORECASE,
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_PART_WORDS = {
    "train": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "dev", "valset"},
    "test": {"test", "testing", "testset"},
}
_LAYOUT = "Put each image in CLASS/, or in train/CLASS/, val/CLASS/ or test/CLASS/."

Listing = dict[tuple[str, ...], list[str]]  # the images of each folder, by its path from the root


def tree_source(root: Path) -> Source:
    side = os.environ.get("LRPILOT_MAX_IMAGE_SIDE") or str(DEFAULT_MAX_SIDE)
    if not side.isdecimal() or int(side) < 1:
        raise UserError(f"LRPILOT_MAX_IMAGE_SIDE must be a number of pixels, not '{side}'.")
    listing: Listing = {}
    count = 0
    for folder, images in _walk(root, (), frozenset()):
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
    return Source(f"{root}\0side {side}", stamp, lambda: _read(listing, int(side)))


def _walk(
    folder: Path, names: tuple[str, ...], ancestors: frozenset[Path]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    if (real := folder.resolve()) in ancestors:
        raise UserError(f"{folder} links to a folder that contains it. Remove the link.")
    with os.scandir(folder) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    images = []
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir():
            inside = (*names, clean_name(entry.name))
            yield from _walk(Path(entry.path), inside, ancestors | {real})
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
        elif _SUFFIX.search(entry.name) and entry.is_file():
            images.append(entry.path)
    if images:
        yield names, images


def _read(listing: Listing, max_side: int) -> Corpus:
    from lrpilot.data.images import decode_images

    parts = {part: _by_class(inside) for part, inside in _by_part(listing).items()}
    classes = sort_classes(parts["train"])
    check_classes(classes, sum(map(len, parts["train"].values())))
    index = {name.casefold(): i for i, name in enumerate(classes)}
    index |= {name: i for i, name in enumerate(classes)}

    paths: list[str] = []
    labels = {}
    for part, images in parts.items():
        coded = []
        for name, files in images.items():
            if (label := index.get(name, index.get(name.casefold()))) is None:
                raise UserError(
                    f"the {part} part has the class '{name}', and the train part does not. "
                    "Rename or remove that folder."
                )
            coded += [(label, file) for file in files]
        coded.sort(key=lambda pair: pair[0])  # the system's spelling of names must not matter
        labels[part] = np.array([label for label, _ in coded])
        paths += [file for _, file in coded]
    if len(paths) >= _NOTICE_FROM:
        print(f"Decoding {len(paths):,} images. Later runs read the cache.", file=sys.stderr)
    bounds = np.cumsum([len(y) for y in labels.values()])[:-1]
    pieces = np.split(decode_images(paths, max_side), bounds)
    return Corpus({p: Part(x, labels[p]) for p, x in zip(labels, pieces, strict=True)}, classes)


def _unwrap(listing: Listing) -> Listing:
    """Step into a lone folder, such as unpacking an archive leaves, unless it is a class."""
    while len({names[:1] for names in listing}) == 1 and all(len(n) > 1 for n in listing):
        listing = {names[1:]: images for names, images in listing.items()}
    return listing


def _by_part(listing: Listing) -> dict[str, Listing]:
    listing = _unwrap(listing)
    tops = _by_top_folder(listing)
    roles = {top: _part_of(top) for top in tops}
    # A folder of images named "train" beside "bus" and "car" is a class.
    has_classes = any(roles[top] and any(inside) for top, inside in tops.items())
    if not has_classes and not all(roles.values()):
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


def _part_of(folder: str) -> str | None:
    words = set(re.findall(r"[a-z]+", folder.lower()))
    matches = [part for part, spellings in _PART_WORDS.items() if words & spellings]
    return matches[0] if len(matches) == 1 else None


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


def _by_class(listing: Listing) -> dict[str, list[str]]:
    tops = _by_top_folder(listing)
    for name, inside in tops.items():
        if {_part_of(names[0]) for names in inside if names} >= {"train", "test"}:
            raise UserError(f"'{name}' has train and test folders inside it. {_LAYOUT}")
    return {
        name: [path for images in inside.values() for path in images]
        for name, inside in tops.items()
    }
