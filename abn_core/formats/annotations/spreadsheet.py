"""A spreadsheet's CSV of video, start, end and label, in any locale."""

import itertools
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from abn_core.errors import AnnotationError, name_some
from abn_core.formats.annotations.columns import TOTAL, Layout, find_layout
from abn_core.formats.annotations.records import Videos, VideoTruth, known_subset, subset_name
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.annotations.times import Times, is_time
from abn_core.formats.words import tidy
from abn_core.support.console import log
from abn_core.support.tables import from_cell, read_rows

CSV_COLUMNS = ("video", "start", "end", "label", "score", "label_score")  # as `infer` writes them
_REMEMBERED_CELLS = 4096  # names and labels repeat, and are then one string each


class _Sheet(NamedTuple):
    """Tuples, which the garbage collector soon stops visiting: a million lists would cost it seconds."""

    lines: list[int]
    rows: list[tuple[str, ...]]

    def column(self, index: int | None) -> list[str]:
        if index is None:
            return [""] * len(self.rows)
        return [cells[index] if index < len(cells) else "" for cells in self.rows]


def _data_rows(text: str, layout: Layout, path: Path, has_notes: bool) -> _Sheet:
    header, header_line = (tuple(map(tidy, layout.header.cells)), layout.header.line) if layout.header else ((), 0)
    sheet, tidied = _Sheet([], []), lru_cache(_REMEMBERED_CELLS)(tidy)
    for line, raw_cells in read_rows(text, layout.delimiter, path):
        cells = tuple(map(tidied, raw_cells))
        is_heading = line <= header_line or cells == header
        is_note = has_notes and cells[0][:1] == "#" and not any(map(is_time, cells))
        is_title = not header and not sheet.rows and len(cells) == 1
        if any(cells) and not (is_heading or is_note or is_title):
            sheet.lines.append(line)
            sheet.rows.append(cells)
    return sheet


def _check_widths(sheet: _Sheet, layout: Layout, path: Path) -> None:
    """An unquoted decimal comma moves every later cell, and shows only as a row that is too long."""
    width = len(layout.header.cells) if layout.header else max(layout.columns.values()) + 1
    if wide := [f"row {line}" for line, cells in zip(*sheet, strict=True) if len(cells) > width and any(cells[width:])]:
        cause = "more cells than headings" if layout.header else f"more than {width} cells, and no headings"
        raise AnnotationError(
            f"{path}, {name_some(wide)}: {cause}. Head each column, and quote cells that hold a {layout.delimiter!r}."
        )
    last_time = max(layout.columns.get(role, 0) for role in ("start", "end", "length"))
    if short := [f"row {line}" for line, cells in zip(*sheet, strict=True) if len(cells) <= last_time]:
        raise AnnotationError(f"{path}, {name_some(short)}: no start and end cells. Complete the row or remove it.")


def _account_for_columns(sheet: _Sheet, layout: Layout, asked: dict[str, str], path: Path) -> None:
    """Says how each column is read. One that is left out but may be the subset or the label is a question."""
    width = max(map(len, sheet.rows), default=0)
    filled = {index for index in range(width) if any(any(cells[index : index + 1]) for cells in sheet.rows)}
    unread = sorted(filled - set(layout.columns.values()))
    values = {index: set(sheet.column(index)) - {""} for index in unread}
    subsets = [index for index in unread if any(map(known_subset, values[index]))]
    words = [index for index in unread if index not in subsets and not all(map(is_time, values[index]))]
    for role, likely in (("subset", subsets), ("label", words)):
        if likely and role not in layout.columns and role not in asked:
            titles = name_some(list(map(layout.title, likely)), 8)
            raise AnnotationError(
                f"{path}: no column is headed {role!r}, but {titles} may hold it. "
                f'Say which with --columns "{role}=HEADING", or "{role}=" for none.'
            )
    in_order = sorted(layout.columns, key=layout.columns.__getitem__)
    read = [f"{layout.title(layout.columns[role])} as {role}" for role in in_order if layout.columns[role] in filled]
    rest = f" Not read: {name_some(list(map(layout.title, unread)), 12)}; --columns can name them." if unread else ""
    log.info("%s: reading %s.%s", path, ", ".join(read), rest)


def _refuse_sums(videos: dict[str, VideoTruth]) -> None:
    """A last row that adds up the others is a total under a name that we do not know."""
    *others, last = videos.values()
    above = np.concatenate([np.zeros((0, 2)), *(truth.segments for truth in others)])
    is_lone = len(above) > 1 and last.labels == [""] and last.segments[0, 0] > above[:, 0].max()
    if is_lone and np.allclose(last.segments[0], above.sum(axis=0), rtol=0, atol=0.005):
        raise AnnotationError(f"{last.where} adds up the rows above it. Remove it or, if it is a segment, move it up.")


def read_table(text: str, path: Path, asked: dict[str, str]) -> Videos:
    layout = find_layout(text, path, asked)
    is_ours = bool(layout.header and tuple(layout.header.cells) == CSV_COLUMNS)  # which has no notes and no totals
    sheet = _data_rows(text, layout, path, has_notes=not is_ours)
    _check_widths(sheet, layout, path)
    _account_for_columns(sheet, layout, asked, path)
    is_length, unescaped = "length" in layout.columns, cache(from_cell)
    roles = ("video", "label", "subset", "start", "length" if is_length else "end", "duration")
    names, labels, subsets, *time_columns = (sheet.column(layout.columns.get(role)) for role in roles)
    times, videos = Times(itertools.chain(*time_columns), layout.delimiter), Videos()
    file_name = str(path)
    totals = set() if is_ours else {name for name in set(names) if TOTAL.fullmatch(name.lower())}
    for line, name, label, subset, first, second, duration in zip(
        sheet.lines, names, labels, subsets, *time_columns, strict=True
    ):
        where, name = f"{file_name}, row {line}", unescaped(name)
        if name in totals and not label.strip("0123456789"):
            log.warning("%s is a total, and is left out.", where)
            continue
        if not name:
            raise AnnotationError(f"{where}: no video name. Fill it in on every row.")
        side = subset_name(subset, where) if subset else None
        truth = videos.get(name) or videos.setdefault(name, VideoTruth(where, side))
        if side != truth.subset:
            raise AnnotationError(f"{where}: {name} has another subset at {truth.where}. Give it one.")
        if duration:
            truth.set_duration(times.seconds(duration, where), where)
        if first or second:  # both blank lists a video in which nothing happens
            start, end = times.seconds(first, where), times.seconds(second, where)
            truth.add(start, start + end if is_length else end, unescaped(label), where)
    if videos and not is_ours:
        _refuse_sums(videos)
    return videos


def read(file: AnnotationFile) -> Videos:
    return read_table(file.text, file.path, file.asked)
