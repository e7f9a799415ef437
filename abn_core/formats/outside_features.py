"""Features as other programs store them."""

import re
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, first_line
from abn_core.support.text_files import read_json, read_text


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


def read_csv(path: Path) -> np.ndarray:
    lines = [
        line for line in read_text(path).splitlines() if line.strip(' \t,;"') and not line.startswith(("# ", "sep="))
    ]
    delimiter = next((each for each in "\t;," if lines and each in lines[-1]), ",")
    rows = [(line if delimiter == "," else line.replace(",", ".")).rstrip().removesuffix(delimiter) for line in lines]
    first = [cell.strip(' "') for cell in rows[0].split(delimiter)] if rows else []
    if first and first[0].lower() in ("", "index", "frame", "time"):
        raise AbnError(f"{path} has an index column or an empty first cell. Save it without (pandas: index=False).")
    # f0, f1, ... as BMN writes them, or pandas' bare 0, 1, ...
    numbers = [int(found[1]) if (found := re.fullmatch(r"f?(\d+)", cell, re.IGNORECASE)) else -1 for cell in first]
    is_numbered = len(first) > 2 and sorted(numbers) == list(range(len(first)))
    rows = rows[1:] if is_numbered or not any(map(_is_number, first)) else rows
    if not rows:
        raise AbnError(f"{path} has no rows of numbers.")
    try:
        values = np.loadtxt(rows, delimiter=delimiter, quotechar='"', comments=None, dtype=np.float32, ndmin=2)
        return values[:, np.argsort(numbers)] if is_numbered else values
    except (ValueError, IndexError) as error:
        raise AbnError(f"{path} is not a table of numbers under one header row: {first_line(error)}") from None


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
