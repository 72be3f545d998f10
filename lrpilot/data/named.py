"""The well-known data sets: where under the data folder they may be, and where they come from."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lrpilot.data.archives import ARCHIVE_SUFFIXES, read_archive, read_member
from lrpilot.data.cache import stamp_of
from lrpilot.data.cifar import CIFAR10, CIFAR100, CifarEdition
from lrpilot.data.idx import FASHION_CLASSES, IdxEdition
from lrpilot.data.parts import Corpus, Source
from lrpilot.errors import UserError

_SEARCH_DEPTH = 3


@dataclass(frozen=True)
class Named:
    pattern: str  # what the name of a folder or archive that holds it contains
    editions: tuple[CifarEdition | IdxEdition, ...]
    url: str
    checksums: dict[str, str]  # the md5 of each file under `url`
    folder: str = ""  # where downloads go; as in torchvision, so that the two share them

    def key_of(self, filename: str) -> str | None:
        """The official name of a file, which may be gzipped or spelled `images.idx3`."""
        name = filename.lower().removesuffix(".gz").replace(".idx", "-idx")
        return name if any(name in edition.files for edition in self.editions) else None

    def edition_in(self, keys: Iterable[str]) -> CifarEdition | IdxEdition | None:
        return next((e for e in self.editions if set(keys) >= set(e.files)), None)


CATALOGUE = {
    "cifar10": Named(
        r"cifar[-_ ]?10(?!0)|^cifar$",
        CIFAR10,
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Named(
        r"cifar[-_ ]?100|^cifar$",
        CIFAR100,
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "fashion-mnist": Named(
        r"fashion|^fmnist",
        (IdxEdition("fashion-mnist", FASHION_CLASSES),),
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        "FashionMNIST/raw",
    ),
    "mnist": Named(
        r"^mnist(?!.*fashion)",  # not KMNIST or Fashion-MNIST, whose files have the same names
        (IdxEdition("mnist", tuple("0123456789")),),
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        "MNIST/raw",
    ),
}


def source(name: str, data_dir: Path, download: bool, encoding: str | None = None) -> Source:
    named, data_dir = CATALOGUE[name], data_dir.resolve()
    paths = _locate(named, data_dir)
    if not paths and download:
        from lrpilot.data.download import fetch

        for file, md5 in named.checksums.items():
            fetch(named.url + file, md5, data_dir / named.folder / file)
        paths = _locate(named, data_dir)
    if not paths:
        raise UserError(_not_found(name, data_dir))
    return Source(f"{name} {data_dir}", stamp_of(paths), lambda: _read(named, paths, encoding))


def _locate(named: Named, data_dir: Path) -> list[Path]:
    """The files of one whole edition, or else the archives that may hold one."""
    listings = list(_listings(named, data_dir, _SEARCH_DEPTH))
    for listing in listings:
        paths = {key: path for path in listing if (key := named.key_of(path.name))}
        if edition := named.edition_in(paths):
            return [paths[key] for key in edition.files]
    return [
        path
        for listing in listings
        for path in listing
        if path.name.lower().endswith(ARCHIVE_SUFFIXES)
        and any(re.search(named.pattern, part.lower()) for part in path.parts[-2:])
    ]


def _listings(named: Named, folder: Path, depth: int) -> Iterator[list[Path]]:
    """The files of each folder that may hold the data set, its own folders before `folder`."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    for entry in entries if depth else ():
        if re.search(f"{named.pattern}|^raw$", entry.name.lower()):
            yield from _listings(named, entry, depth - 1)
    yield [entry for entry in entries if not entry.name.startswith(".") and entry.is_file()]


def _read(named: Named, paths: list[Path], encoding: str | None) -> Corpus:
    contents = {}
    for path in paths:
        if key := named.key_of(path.name):
            with path.open("rb") as file:
                contents[key] = read_member(file, str(path))
        else:
            contents = read_archive(path, named.key_of)
        if edition := named.edition_in(contents):
            return edition.decode(contents, encoding)
    raise UserError(
        f"{_expected(named)} are not all in {' or '.join(map(str, paths))}. Replace that with "
        f"the files from {named.url}. If it holds images, unpack it and give the folder's path "
        "as the data set."
    )


def _expected(named: Named) -> str:
    return " or ".join(f"[{', '.join(edition.files)}]" for edition in named.editions)


def _not_found(name: str, data_dir: Path) -> str:
    named = CATALOGUE[name]
    listings = _listings(named, data_dir, _SEARCH_DEPTH)
    seen = [path.name for listing in listings for path in listing if named.key_of(path.name)]
    return (
        f"not found in {data_dir}{'' if data_dir.is_dir() else ', which is not a folder'}. "
        f"Looked there, and in folders and archives named after {name}, for {_expected(named)}"
        + (f", and found only {', '.join(seen)}" if seen else "")
        + f". Add --download, set --data-dir, or put {', '.join(named.checksums)} from "
        f"{named.url} in {data_dir / named.folder}."
    )
