"""A delimited text file, row by row."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import chardet

from lrpilot.data.text import decoding
from lrpilot.errors import UserError

Row = tuple[int, list[str]]  # a line number, and the cells on it

SAMPLE_ROWS = 200
_SEPARATORS = "\t;|,"  # the comma loses ties: beside another separator, it is a decimal mark
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel's. A table has few letters to go by, and with cp1250 here, Western "m²" and "£" are misread.
_CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gbk")


class Sheet:
    def __init__(self, content: bytes, encoding: str | None) -> None:
        self.content = content
        self.encoding = encoding or chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=UNICODE + _CODE_PAGES,
            compat_names=False,
        ).get("encoding")
        if not self.encoding:
            raise UserError("this is not a text file. Save the table as CSV, or give --encoding.")
        self.separator = max(_SEPARATORS, key=self._regularity)
        if self._regularity(self.separator) < 2 <= self._regularity(" "):
            self.separator = " "  # np.savetxt's; a last resort, since names have spaces too

    def rows(self, first_line: int = 1, separator: str = "") -> Iterator[Row]:
        """Those that are not empty, with their cells stripped."""
        line, separator = first_line, separator or self.separator
        with decoding("the file", self.encoding) as codec:
            file = islice(io.TextIOWrapper(io.BytesIO(self.content), codec), first_line - 1, None)
            lines = (text.lstrip("\ufeff") for text in file)  # a byte-order mark is not in a cell
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            try:
                for cells in reader:
                    text = "".join(cells)
                    if "\0" in text:
                        raise UserError(f"line {line} has a NUL. Remove it, or give --encoding.")
                    if text.partition("\n")[2].count(separator) >= max(1, len(cells) - 1):
                        raise csv.Error("a cell takes in the rows below it")
                    if text.strip():
                        yield line, list(map(str.strip, cells))
                    line = first_line + reader.line_num
            except csv.Error as error:
                raise UserError(f"line {line} is not CSV ({error}). Close its quote.") from None

    def _regularity(self, separator: str) -> int:
        """How many of the first rows this separator cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        with suppress(UserError):  # a wrong one makes overlong cells; a real fault comes up again
            for _, cells in islice(self.rows(separator=separator), SAMPLE_ROWS):
                widths[len(cells)] += len(cells) > 1
        return max(widths.values(), default=0)
