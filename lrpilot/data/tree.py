"""Folders of images with one sub-folder a class, perhaps inside train, val and test parts."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lrpilot.data import limits
from lrpilot.data.cache import stamp_of
from lrpilot.data.labels import check_classes, sort_classes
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
_LAYOUT = "Put each image in CLASS/, or in train/CLASS/, val/CLASS/ or test/CLASS/."

Listing = dict[tuple[str, ...], list[str]]  # the images of each folder, by its path from the root
Labelled = dict[str, list[tuple[int, str]]]  # each part's images, after their labels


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
    empty, other = ([p for p in left_out if p.endswith("/") == is_dir] for is_dir in (True, False))
    notes = [f"Left out, as folders with no images: {listed(empty)}"] if empty else []
    notes += [f"Left out, as files that are not images: {listed(other, 3)}"] if other else []

    def read() -> Corpus:
        try:
            parts, classes = _labelled(listing, encoding)
        except UserError as error:  # a folder that seems to be there may be the cause
            raise UserError(f"{error} {notes[0]}." if empty else str(error)) from None
        return Corpus(_decode(parts, int(side)), classes, (*notes, *_doubts(listing)))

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


def _labelled(listing: Listing, encoding: str | None) -> tuple[Labelled, tuple[str, ...]]:
    parts = {part: _by_class(inside, encoding) for part, inside in _by_part(listing).items()}
    classes = sort_classes(parts["train"])
    check_classes(classes, sum(map(len, parts["train"].values())))
    index = {name.casefold(): i for i, name in enumerate(classes)}
    index |= {name: i for i, name in enumerate(classes)}

    labelled = {}
    for part, images in parts.items():
        coded = []
        for name, files in images.items():
            if (label := index.get(name, index.get(name.casefold()))) is None:
                raise UserError(
                    f"the {part} part has the class '{name}', and the train part does not. "
                    "Rename or remove that folder."
                )
            coded += [(label, file) for file in files]
        # By label alone: the system's spelling of names must not matter.
        labelled[part] = sorted(coded, key=lambda pair: pair[0])
    return labelled, classes


def _decode(parts: Labelled, max_side: int) -> dict[str, Part]:
    from lrpilot.data.images import decode_images

    paths = [path for pairs in parts.values() for _, path in pairs]
    if len(paths) >= _NOTICE_FROM:
        print(f"Decoding {len(paths):,} images. Later runs read the cache.", file=sys.stderr)
    labels = [np.array([label for label, _ in pairs]) for pairs in parts.values()]
    pieces = np.split(decode_images(paths, max_side), np.cumsum([len(y) for y in labels])[:-1])
    return dict(zip(parts, map(Part, pieces, labels), strict=True))


def _doubts(listing: Listing) -> Iterator[str]:
    """Parts under names that we do not know look just like cat/day, cat/night, dog/day..."""
    tops = _by_top_folder(_by_part(listing)["train"])
    shared = set.intersection(*({names[:1] for names in top} for top in tops.values())) - {()}
    if len(shared) > 1:
        yield (
            f"Merged, as sub-folders of every class: {listed(sorted(n for (n,) in shared))}. If "
            f"these are the classes, rename {listed(list(tops))} to train, val or test"
        )


def _unwrap(listing: Listing) -> Listing:
    """Step into a lone folder, such as unpacking an archive leaves, unless it is a class."""
    while len({names[:1] for names in listing}) == 1 and all(len(n) > 1 for n in listing):
        listing = {names[1:]: images for names, images in listing.items()}
    return listing


def _by_part(listing: Listing) -> dict[str, Listing]:
    listing = _unwrap(listing)
    tops = _by_top_folder(listing)
    roles = folder_roles(tops)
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


def _by_class(listing: Listing, encoding: str | None) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for name, inside in _by_top_folder(listing).items():
        if {*folder_roles({names[0] for names in inside if names}).values()} >= {"train", "test"}:
            raise UserError(f"'{name}' has train and test folders inside it. {_LAYOUT}")
        # A zip from Windows leaves names in its code page, which Python keeps as escaped bytes.
        text = as_name(name.encode(errors="surrogateescape"), encoding)
        classes.setdefault(text, []).extend(path for paths in inside.values() for path in paths)
    return classes
