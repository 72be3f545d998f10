"""Fetch one file: once across processes, with a time-out, checked, and whole or not at all."""

import hashlib
import http.client
import sys
import urllib.request
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from lrpilot.data import limits
from lrpilot.errors import UserError
from lrpilot.files import atomic_write

TIMEOUT = 30.0  # seconds of silence from the server


def fetch(url: str, md5: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                _transfer(url, md5, path)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"could not download {url} ({getattr(error, 'reason', error)}). "
            f"Try again, or fetch it by other means and save it as {path}."
        ) from None


def _transfer(url: str, md5: str, path: Path) -> None:
    print(f"Downloading {url} to {path}", file=sys.stderr)
    digest = hashlib.md5(usedforsecurity=False)  # the sum that the data sets' authors publish
    with (
        atomic_write(path) as file,
        urllib.request.urlopen(url, timeout=TIMEOUT) as response,
        tqdm(total=response.length, unit="B", unit_scale=True, disable=None, leave=False) as bar,
    ):
        while block := response.read(2**16):
            bar.update(len(block))
            digest.update(block)
            file.write(block)
            if file.tell() > limits.MAX_MEMBER_BYTES:
                raise OSError("the reply is too large to be that file")
        if digest.hexdigest() != md5:
            raise OSError(f"wrong checksum: {file.tell():,} bytes came, cut short or altered")
