"""A delimited text file: row by row to find its layout and its faults, and in bulk by pandas."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from lrpilot.data.text import decoding
from lrpilot.errors import UserError

Row = tuple[int, list[str]]  # a line number, and the cells on it

SAMPLE_ROWS = 200
_SEPARATORS = "\t;|,"  # the comma loses ties: beside another separator, it is a decimal mark
_CELLS_A_FRAME = 2**22


class Sheet:
    """Both views leave out the empty rows, so they count rows alike."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        self.separator = max(_SEPARATORS, key=self._regularity)
        if self._regularity(self.separator) < 2 <= self._regularity(" "):
            self.separator = " "  # np.savetxt's; a last resort, since names have spaces too

    def rows(self, first_line: int = 1, separator: str = "") -> Iterator[Row]:
        with self._opened(first_line) as file:
            reader = csv.reader(file, delimiter=separator or self.separator, skipinitialspace=True)
            line = first_line
            try:
                for cells in reader:
                    if "\0" in (text := "".join(cells)):
                        raise UserError(
                            "this is not a text file, or it is in UTF-16. Save the table as CSV "
                            "in UTF-8, or give --encoding, such as utf-16-le."
                        )
                    if text.strip() and not (line == 1 and text.startswith("sep=")):  # Excel's hint
                        yield line, cells
                    line = first_line + reader.line_num
            except csv.Error as error:
                raise UserError(f"line {line} is not CSV ({error}). Close its quote.") from None

    def frames(self, first_line: int, width: int, text: Iterable[int]) -> Iterator[pd.DataFrame]:
        """A column holds numbers if all its cells are plain ones, and otherwise stripped text."""
        with self._opened(first_line) as file:
            for frame in pd.read_csv(
                file,
                sep=self.separator,
                names=range(width),
                index_col=False,
                dtype=dict.fromkeys(text, object),
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=max(1, _CELLS_A_FRAME // width),
            ):
                for i in frame.select_dtypes(exclude="number"):
                    frame[i] = frame[i].map(lambda c: str(c).strip() or None, na_action="ignore")
                yield frame.dropna(how="all")

    @contextmanager
    def _opened(self, first_line: int) -> Iterator[TextIO]:
        with decoding("the file", self.encoding) as codec, self.path.open(encoding=codec) as file:
            if file.read(1) != "\ufeff":  # a byte-order mark is no part of the first cell
                file.seek(0)
            for _ in range(first_line - 1):
                file.readline()
            yield file

    def _regularity(self, separator: str) -> int:
        """How many of the first rows this separator cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        with suppress(UserError):  # a wrong one makes overlong cells; a real fault comes up again
            for _, cells in islice(self.rows(separator=separator), SAMPLE_ROWS):
                widths[len(cells)] += len(cells) > 1
        return max(widths.values(), default=0)
