"""The folder of a comparison. A file in it is replaced only if it is still as compare wrote it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from lrpilot.errors import UserError
from lrpilot.files import append_lines, read_records, write_atomically
from lrpilot.run.jobs import Store

RESULTS = ("table.md", "results.json", "sweep.png", "curves.png")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


class Folder:
    """Besides the runs, runs.jsonl says which flags they are of, and what has been written."""

    def __init__(self, path: Path, flags: dict[str, Any], overwrite: bool) -> None:
        self.path, self.log = path, path / "runs.jsonl"
        records = read_records(self.log) if self.log.is_file() else []
        theirs = records[0].get("lrpilot_compare") if records else None
        self.written = {mark for r in records if theirs is not None for mark in r.get("wrote", ())}
        self._refuse_foreign([self.log.name] * (os.path.lexists(self.log) and theirs is None))
        # Hashed, since a flag can hold a path and the folder is there to be shown.
        ours = {name: _hash(ascii(value).encode()) for name, value in flags.items()}
        if overwrite or theirs is None:
            header = {"lrpilot_compare": ours, "wrote": sorted(self.written)}
            write_atomically(self.log, (json.dumps(header) + "\n").encode())
        elif changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            raise UserError(
                f"{path} holds a comparison with another {', '.join(changed)}. Choose another "
                "--out, or add --overwrite."
            )
        self.store = Store(self.log)

    def _is_foreign(self, name: str) -> bool:
        path = self.path / name
        try:
            return path.is_symlink() or _hash(path.read_bytes()) not in self.written
        except OSError:
            return os.path.lexists(path)

    def _refuse_foreign(self, known: list[str]) -> None:
        if names := known + list(filter(self._is_foreign, RESULTS)):
            raise UserError(
                f"{self.path} holds {', '.join(names)}, which this version of compare did not "
                "write, or which changed since. Choose another --out, or move "
                f"{'them' if names[1:] else 'it'}."
            )

    def write(self, contents: list[bytes]) -> None:
        """In the order of RESULTS. They are noted first, so that a kill leaves none unaccounted."""
        self._refuse_foreign([])
        append_lines(self.log, json.dumps({"wrote": list(map(_hash, contents))}) + "\n")
        for name, content in zip(RESULTS, contents, strict=True):
            write_atomically(self.path / name, content)
