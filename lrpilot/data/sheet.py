"""The rows of a delimited text file, whatever its encoding and separator."""

import codecs
import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lrpilot.errors import UserError

Row = tuple[int, list[str]]  # a line number, and the cells on it

SAMPLE_ROWS = 200
_SEPARATORS = "\t;|,"  # the comma loses ties: beside another separator, it is a decimal mark


class Sheet:
    """Iterates over the rows that are not empty, as often as it is asked to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.encoding = _encoding(path)
        self.separator = max(_SEPARATORS, key=self._regularity)

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self.separator)

    def _rows(self, separator: str) -> Iterator[Row]:
        with self.path.open(encoding=self.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            line = 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells) and not (
                        line == 1 and cells[0].startswith("sep=")  # Excel's hint
                    ):
                        yield line, cells
                    line = reader.line_num + 1
            except (csv.Error, UnicodeError) as error:
                raise UserError(
                    f"line {line} or one soon after is not CSV text ({error}). Look for an "
                    "unclosed quote, or save the table again as CSV in UTF-8."
                ) from None

    def _regularity(self, separator: str) -> int:
        """How many of the first rows this separator cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        try:
            for _, cells in islice(self._rows(separator), SAMPLE_ROWS):
                widths[len(cells)] += len(cells) > 1
        except UserError:
            pass  # a wrong separator makes overlong cells; a real fault comes up again later
        return max(widths.values(), default=0)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(1024)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in start:
            raise UserError("this is not a text file. Save the table as CSV in UTF-8.")
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block := file.read(2**20):
                decoder.decode(block)
        except UnicodeDecodeError:
            return "cp1252"  # Excel's plain "CSV" in western locales; only names are affected
    return "utf-8-sig"
