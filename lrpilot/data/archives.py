"""Files inside tar, zip and gzip archives. Nothing is ever extracted to disk."""

import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lrpilot.data import limits
from lrpilot.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Turn what the decompressors raise into one message."""
    try:
        yield
    except (
        EOFError,
        OSError,
        RuntimeError,  # zipfile's, for passwords and unknown methods
        UnicodeError,
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if isinstance(error, PermissionError):
            raise
        reason = str(error).partition("\n")[0].rstrip(":") or "it ends early"
        raise UserError(f"{name} is damaged or incomplete ({reason}). Replace it.") from None


def read_member(file: IO[bytes] | io.BufferedIOBase, name: str) -> bytes:
    """A file's content, gunzipped if need be: browsers unpack a download but keep its name."""
    with reading(name):
        data = _read_limited(file, name)
        if data.startswith(b"\x1f\x8b"):
            data = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    return data


def _read_limited(file: IO[bytes] | io.BufferedIOBase, name: str) -> bytes:
    data = file.read(limits.MAX_MEMBER_BYTES + 1)
    if len(data) > limits.MAX_MEMBER_BYTES:
        raise UserError(
            f"{name} unpacks to over {limits.MAX_MEMBER_BYTES / 2**20:g} MiB, so it is not the "
            "official file. Replace it."
        )
    return data


def read_archive(path: Path, key_of: Callable[[str], str | None]) -> dict[str, bytes]:
    """The regular files whose base names `key_of` gives a key, under those keys."""
    found = {}
    with reading(path):
        for name, file in _members(path):
            if key := key_of(name.replace("\\", "/").rpartition("/")[2]):
                found[key] = read_member(file, f"{name} in {path}")
    return found


def _members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as member:
                    yield entry.filename, member
        return
    with tarfile.open(path) as tar:
        for info in tar:
            # Skipping a member means decompressing it, so unwanted ones count too.
            limits.check_decoded_size(info.offset_data + info.size, f"Replace {path}.")
            if info.isfile() and (file := tar.extractfile(info)):
                yield info.name, file
        # tarfile stops at the end marker, short of the checksum that follows a gzip stream.
        tar.fileobj.read(2**20)
