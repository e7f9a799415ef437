"""The one reader of delimited text, as spreadsheets save it in any locale."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from abn_core.errors import AbnError

DELIMITERS = (",", ";", "\t", "|")
_SAMPLED_ROWS = 50
_LIKE_A_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """The rows that hold anything, less Excel's `sep=` line."""
    lines = map(itemgetter(0), _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    last_line = 0
    try:
        for cells in reader:
            spans_lines, last_line = reader.line_num > last_line + 1, reader.line_num
            if spans_lines and any(("\n" in cell or "\r" in cell) and cell.count(delimiter) > 1 for cell in cells):
                raise csv.Error(f"one cell holds whole rows, up to row {last_line}")
            if "".join(cells).strip() and not (last_line == 1 and cells[0].startswith("sep=")):
                yield Row(last_line, cells)
    except csv.Error as error:
        raise AbnError(f"{path} is not a CSV file: {error}. Look for a quote that is never closed.") from None


def first_rows(text: str, delimiter: str, path: Path) -> list[Row]:
    return list(itertools.islice(read_rows(text, delimiter, path), _SAMPLED_ROWS))


def likely_delimiter(text: str, path: Path) -> str:
    """The one that splits most rows. A comma comes last, as it is also a decimal mark."""
    shares = {}
    for delimiter in sorted(DELIMITERS, key=",".__eq__):
        with suppress(AbnError):
            rows = first_rows(text, delimiter, path)
            shares[delimiter] = sum(len(row.cells) > 1 for row in rows) / max(1, len(rows))
    return next((delimiter for delimiter, share in shares.items() if share > 0.5), ",")


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if _LIKE_A_FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    """The inverse of `as_cell`."""
    return cell[1:].strip() if cell.startswith("'") and _LIKE_A_FORMULA.match(cell) else cell


def as_table_text(rows: Iterable[Sequence[object]]) -> str:
    """So that cells from any source go through the one reader of tables."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(rows)
    return text.getvalue()
