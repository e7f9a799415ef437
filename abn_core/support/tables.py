"""The one reader of delimited text, as spreadsheets save it in any locale."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from abn_core.errors import AbnError

DELIMITERS = (",", ";", "\t", "|")
_SAMPLED_ROWS = 50
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def read_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """The rows that hold anything, less Excel's `sep=` line."""
    lines = (found[0] for found in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(("\n" in cell or "\r" in cell) and cell.count(delimiter) > 1 for cell in cells):
                raise csv.Error(f"one cell holds whole rows, up to row {reader.line_num}")
            if any(cell.strip() for cell in cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                yield Row(reader.line_num, cells)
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
