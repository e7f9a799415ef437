"""Features as other programs store them."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import FeatureError, first_line, name_some
from abn_core.limits import MAX_FEATURE_FILE_BYTES
from abn_core.support.console import log
from abn_core.support.tables import likely_delimiter, read_rows
from abn_core.support.text_files import read_json, read_text, unpacked_bytes

ARRAY_SUFFIXES, PICKLE_SUFFIXES = (".npy", ".npz", ".pt", ".pth"), (".pkl", ".pickle")
_FEATURE_KEYS = ("features", "feature", "feats", "feat")
_CROP_COUNTS = (1, 5, 10)
_COMPARED = 512  # rows and columns of each table
_ALIKE_SHARE = 0.85


def _as_table(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise FeatureError(f"{path} holds {array.dtype} values. Save the features as floats.")
    if array.ndim != 3:
        return array
    axes = [axis for axis in (1, 0) if array.shape[axis] in _CROP_COUNTS]
    # A video of five or ten snippets looks like crops too. Crops come second more often, and ten is their usual number.
    axes.sort(key=lambda axis: -array.shape[axis])
    if len(axes) > 1 and array.shape[0] == array.shape[1] > 1:
        log.warning("%s has shape %s, so its second axis is taken for crops.", path, list(array.shape))
    return array.mean(axis=axes[0], dtype=np.float32) if axes else array


def _only_array(arrays: Mapping[str, Any], path: Path) -> Any:
    names = [name for name in arrays if len(arrays) == 1 or str(name).lower() in _FEATURE_KEYS]
    if len(names) != 1:
        raise FeatureError(
            f"{path} holds {name_some(list(map(str, arrays))) or 'nothing'}. Name the one to read 'features'."
        )
    return arrays[names[0]]


def _load_npz(path: Path) -> np.ndarray:
    if unpacked_bytes(path) > MAX_FEATURE_FILE_BYTES:
        raise FeatureError(f"{path} unpacks to over {MAX_FEATURE_FILE_BYTES >> 30} GB. Split it.")
    with np.load(path) as arrays:
        return np.asarray(_only_array(arrays, path))


def _load_torch(path: Path) -> np.ndarray:
    import torch

    loaded = torch.load(path, map_location="cpu", weights_only=True)
    tensor = _only_array(loaded, path) if isinstance(loaded, dict) else loaded
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"it holds a {type(tensor).__name__}")
    return tensor.detach().float().numpy()


def read_array(path: Path) -> np.ndarray:
    """From NumPy or PyTorch, with any crops averaged. No code in the file is run."""
    suffix = path.suffix.lower()
    try:
        if suffix in PICKLE_SUFFIXES:
            raise pickle.UnpicklingError
        if suffix == ".npy":
            return _as_table(np.lib.format.open_memmap(path, mode="r"), path)
        return _as_table(_load_npz(path) if suffix == ".npz" else _load_torch(path), path)
    except pickle.UnpicklingError:
        raise FeatureError(
            f"{path} is a pickle, which could run code. If you trust it, convert it: "
            "`numpy.save('name.npy', pickle.load(open('name.pkl', 'rb')))`, or with `torch.load` for a .pt file."
        ) from None
    except (ValueError, EOFError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise FeatureError(f"{path} is cut short, or is not a plain numeric array ({first_line(error)}).") from None


def rgb_with_flow(rgb: np.ndarray, flow: np.ndarray, path: Path) -> np.ndarray:
    """Flow needs one frame more, so it may lack the last snippet."""
    if rgb.ndim != 2 or flow.ndim != 2 or abs(len(rgb) - len(flow)) > 1:
        raise FeatureError(f"{path} has shape {list(rgb.shape)}, and its flow {list(flow.shape)}. Extract both again.")
    count = min(len(rgb), len(flow))
    return np.concatenate([rgb[:count], flow[:count]], axis=1)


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
            raise FeatureError(
                f"{path} has an index column or an empty first cell. Save it without (pandas: index=False)."
            )
        if not rows and order is None and (order := _column_order(cells)) is not None:
            continue
        try:
            rows.append(np.array(cells, np.float32))
        except ValueError as error:
            raise FeatureError(f"{path}, row {row.line}: not all numbers ({first_line(error)}).") from None
        if len(cells) != len(rows[0] if order is None else order):
            raise FeatureError(f"{path}, row {row.line}: {len(cells)} numbers, unlike the rows above. Save it again.")
    if not rows:
        raise FeatureError(f"{path} has no rows of numbers.")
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
        raise FeatureError(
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
