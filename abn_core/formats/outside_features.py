"""Features as other programs store them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, first_line
from abn_core.support.tables import likely_delimiter, read_rows
from abn_core.support.text_files import read_json, read_text

_COMPARED = 512  # rows and columns of each table
_ALIKE_SHARE = 0.85


def read_npy(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise AbnError(f"{path} is cut short, or is not a plain numeric array ({first_line(error)}).") from None
    if array.dtype.kind not in "fiu":
        raise AbnError(f"{path} holds {array.dtype} values. Save the features as floats.")
    return array


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _column_order(cells: list[str]) -> np.ndarray | None:
    """If `cells` are headings: words, BMN's f0, f1, ... in any order, or pandas' bare 0, 1, ..."""
    numbers = [int(found[1]) if (found := re.fullmatch(r"f?(\d+)", cell, re.IGNORECASE)) else -1 for cell in cells]
    if len(cells) > 2 and sorted(numbers) == list(range(len(cells))):
        return np.argsort(numbers)
    return None if any(map(_is_number, cells)) else np.arange(len(cells))


def read_csv(path: Path) -> np.ndarray:
    text = read_text(path)
    delimiter = likely_delimiter(text, path)
    rows, order = list[np.ndarray](), None
    for row in read_rows(text, delimiter, path):
        cells = [cell.replace(",", ".").strip() for cell in row.cells]
        while not cells[-1]:
            cells.pop()
        if cells[0].startswith("# "):
            continue
        if not rows and cells[0].lower() in ("", "index", "frame", "time"):
            raise AbnError(f"{path} has an index column or an empty first cell. Save it without (pandas: index=False).")
        if not rows and order is None and (order := _column_order(cells)) is not None:
            continue
        try:
            rows.append(np.array(cells, np.float32))
        except ValueError as error:
            raise AbnError(f"{path}, row {row.line}: not all numbers ({first_line(error)}).") from None
        if len(cells) != len(rows[0] if order is None else order):
            raise AbnError(f"{path}, row {row.line}: {len(cells)} numbers, unlike the rows above. Save it again.")
    if not rows:
        raise AbnError(f"{path} has no rows of numbers.")
    return np.stack(rows) if order is None else np.stack(rows)[:, order]


def read_authors_json(path: Path, max_slots: int) -> tuple[np.ndarray, np.ndarray]:
    """[snippets, slots, width], and which slots are filled."""
    try:
        snippets = [entry["features"][:max_slots] for entry in read_json(path)["video_features"]]
        width = next((len(rows[0]) for rows in snippets if rows), 0)
        values = np.zeros((len(snippets), max([1, *map(len, snippets)]), width), np.float32)
        filled = np.zeros(values.shape[:2], np.float32)
        for index, rows in enumerate(snippets):
            if rows:
                values[index, : len(rows)], filled[index, : len(rows)] = np.array(rows, ndmin=2).reshape(-1, width), 1
    except (KeyError, TypeError, ValueError) as error:
        raise AbnError(
            f'{path} is not {{"video_features": [{{"features": [[...]]}}]}} of one width ({first_line(error)}).'
        ) from None
    return values, filled


def why_width_first(tables: Sequence[np.ndarray]) -> str | None:
    """The evidence that these are [width, snippets], if there is any."""
    rows, columns = ({table.shape[axis] for table in tables} for axis in (0, 1))
    if len(rows) == 1 and len(columns) > 1:
        return f"all have {min(rows)} rows, while their columns vary"
    if len(rows) > 1 or min(*rows, *columns) < 2:
        return None
    corners = (table[:_COMPARED, :_COMPARED].astype(np.float64) for table in tables)
    corners = (each - each.mean(axis=1, keepdims=True) for each in corners)  # a snippet's channels may rise together
    down, across = np.mean([[np.mean(np.diff(each, axis=axis) ** 2) for axis in (0, 1)] for each in corners], axis=0)
    return "neighbouring columns are more alike than neighbouring rows" if across < _ALIKE_SHARE * down else None
