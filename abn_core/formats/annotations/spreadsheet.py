"""A spreadsheet's CSV of video, start, end and label, in any locale."""

import re
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, name_some
from abn_core.formats.annotations.columns import Layout, find_layout, parse_columns
from abn_core.formats.annotations.records import VideoTruth, known_subset, subset_name
from abn_core.formats.annotations.times import Times, is_time
from abn_core.formats.words import tidy
from abn_core.support.console import log
from abn_core.support.tables import Row, read_rows
from abn_core.support.text_files import read_text

_TOTAL = re.compile(r"(grand |sub)?(totale?s?|sum|summe|gesamt|average|mean):?")


def _data_rows(text: str, layout: Layout, path: Path) -> list[Row]:
    header = list(map(tidy, layout.header.cells)) if layout.header else []
    rows: list[Row] = []
    for row in read_rows(text, layout.delimiter, path):
        cells = list(map(tidy, row.cells))
        is_heading = cells == header or (layout.header and row.line <= layout.header.line)
        is_note = cells[0].startswith("#") and not any(map(is_time, cells))
        is_title = not header and not rows and len(cells) == 1
        if any(cells) and not (is_heading or is_note or is_title):
            rows.append(Row(row.line, cells))
    return rows


def _check_widths(rows: list[Row], layout: Layout, path: Path) -> None:
    """An unquoted decimal comma moves every later cell, and shows only as a row that is too long."""
    width = len(layout.header.cells) if layout.header else max(layout.columns.values()) + 1
    if wide := [f"row {row.line}" for row in rows if any(row.cells[width:])]:
        cause = "more cells than headings" if layout.header else f"more than {width} cells, and no headings"
        raise AbnError(
            f"{path}, {name_some(wide)}: {cause}. Head each column, and quote cells that hold a {layout.delimiter!r}."
        )
    last_time = max(layout.columns.get(role, 0) for role in ("start", "end", "length"))
    if short := [f"row {row.line}" for row in rows if len(row.cells) <= last_time]:
        raise AbnError(f"{path}, {name_some(short)}: no start and end cells. Complete the row or remove it.")


def _account_for_columns(rows: list[Row], layout: Layout, asked: dict[str, str], path: Path) -> None:
    """Says how each column is read. One that is left out but may be the subset or the label is a question."""
    filled = {index for row in rows for index, cell in enumerate(row.cells) if cell}
    unread = sorted(filled - set(layout.columns.values()))
    values = {index: {cell for row in rows for cell in row.cells[index : index + 1] if cell} for index in unread}
    subsets = [index for index in unread if any(map(known_subset, values[index]))]
    words = [index for index in unread if index not in subsets and not all(map(is_time, values[index]))]
    for role, likely in (("subset", subsets), ("label", words)):
        if likely and role not in layout.columns and role not in asked:
            titles = name_some(list(map(layout.title, likely)), 8)
            raise AbnError(
                f"{path}: no column is headed {role!r}, but {titles} may hold it. "
                f'Say which with --columns "{role}=HEADING", or "{role}=" for none.'
            )
    in_order = sorted(layout.columns, key=layout.columns.__getitem__)
    read = [f"{layout.title(layout.columns[role])} as {role}" for role in in_order if layout.columns[role] in filled]
    rest = f" Not read: {name_some(list(map(layout.title, unread)), 12)}; --columns can name them." if unread else ""
    log.info("%s: reading %s.%s", path, ", ".join(read), rest)


def _is_total(record: dict[str, str]) -> bool:
    return bool(_TOTAL.fullmatch(record["video"].lower())) and not record.get("label", "").strip("0123456789")


def _refuse_sums(videos: dict[str, VideoTruth]) -> None:
    """A last row that adds up the others is a total under a name that we do not know."""
    *others, last = videos.values()
    above = np.concatenate([np.zeros((0, 2)), *(truth.segments for truth in others)])
    is_lone = len(above) > 1 and last.labels == [""] and last.segments[0, 0] > above[:, 0].max()
    if is_lone and np.allclose(last.segments[0], above.sum(axis=0), rtol=0, atol=0.005):
        raise AbnError(f"{last.where} adds up the rows above it. Remove it or, if it is a segment, move it up.")


def read_spreadsheet(path: Path, columns: str | None = None) -> dict[str, VideoTruth]:
    text, asked = read_text(path), parse_columns(columns)
    layout = find_layout(text, path, asked)
    rows = _data_rows(text, layout, path)
    _check_widths(rows, layout, path)
    _account_for_columns(rows, layout, asked, path)
    records = [{role: "".join(row.cells[at : at + 1]) for role, at in layout.columns.items()} for row in rows]
    time_roles = layout.columns.keys() & {"start", "end", "length", "duration"}
    times = Times((record[role] for record in records for role in time_roles), layout.delimiter)
    second_role = "length" if "length" in layout.columns else "end"
    videos: dict[str, VideoTruth] = {}
    for row, record in zip(rows, records, strict=True):
        where = f"{path}, row {row.line}"
        if _is_total(record):
            log.warning("%s is a total, and is left out.", where)
            continue
        if not record["video"]:
            raise AbnError(f"{where}: no video name. Fill it in on every row.")
        subset = subset_name(record["subset"], where) if record.get("subset") else None
        truth = videos.setdefault(record["video"], VideoTruth(where, subset))
        if subset != truth.subset:
            raise AbnError(f"{where}: {record['video']} has another subset at {truth.where}. Give it one.")
        if record.get("duration"):
            truth.set_duration(times.seconds(record["duration"], where), where)
        if record["start"] or record[second_role]:  # both blank lists a video in which nothing happens
            start, second = (times.seconds(record[role], where) for role in ("start", second_role))
            truth.add(start, start + second if second_role == "length" else second, record.get("label", ""), where)
    if videos:
        _refuse_sums(videos)
    return videos
