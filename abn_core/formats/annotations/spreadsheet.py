"""A spreadsheet's CSV of video, start, end and label, in any locale."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from abn_core.errors import AbnError
from abn_core.formats.annotations.records import VideoTruth, subset_name
from abn_core.formats.words import tidy
from abn_core.support.console import log
from abn_core.support.text_files import read_text

_COLUMNS = {
    "video": ("video", "videoid", "videoname", "videofile", "file", "filename", "clip", "path", "name", "id"),
    "start": ("start", "starttime", "tstart", "begin", "from", "onset"),
    "end": ("end", "endtime", "tend", "stop", "stoptime", "to", "offset"),
    "label": ("label", "action", "class", "type", "category", "activity"),
    "subset": ("subset", "split", "set"),
    "duration": ("videoduration",),  # a plain "duration" is as often the segment's
}
_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH_ROWS = 50
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")

_Row = tuple[int, list[str]]


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cell.count(delimiter) > 1 and "\n" in cell for cell in row):
            raise csv.Error(f"one cell holds whole rows, up to row {reader.line_num}")
        cells = [tidy(cell) for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _heading(cell: str) -> str:
    """'Start time (s)' and 'start_sec' are 'starttime' and 'start'."""
    return re.sub(
        r"[\W_]", "", re.sub(r"[(\[](s|secs?|seconds|[hms:.,f0]{4,})[)\]]|[ _](s|secs?|seconds)$", "", cell.lower())
    )


def _is_time(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell) or _NUMBER.fullmatch(cell))


def _find_layout(text: str, path: Path) -> tuple[str, int, dict[str, int]]:
    """The delimiter, the last line before the data, and each column's place."""
    heads = {
        each: [row for row, _ in zip(_rows(text, each), range(_HEADER_SEARCH_ROWS), strict=False)]
        for each in _DELIMITERS
    }
    for delimiter, rows in heads.items():
        for line, cells in rows:
            headings = [_heading(cell) for cell in cells]
            found = {key: [each for each in names if each in headings] for key, names in _COLUMNS.items()}
            if all(found[key] for key in ("video", "start", "end")):
                if twice := [names[0] for names in found.values() if names and headings.count(names[0]) > 1]:
                    raise AbnError(f"{path}, row {line}: two columns are named {twice[0]!r}. Remove one.")
                return delimiter, line, {key: headings.index(names[0]) for key, names in found.items() if names}
    # Headings in another language, or none: the documented order applies, unless a heading contradicts it.
    for delimiter in sorted(heads, key=",".__eq__):
        rows = heads[delimiter]
        first = next(
            (i for i, (_, cells) in enumerate(rows) if len(cells) in (3, 4) and all(map(_is_time, cells[1:3]))), None
        )
        if first is None or first > 1:
            continue
        if first and re.search(r"frame|\bms\b|_ms|milli|min|dur|dauer|len", " ".join(rows[0][1][1:3]).lower()):
            break
        log.info("%s: reading the columns as video, start, end and label%s.", path, ", under a heading row" * first)
        return delimiter, rows[0][0] if first else 0, {"video": 0, "start": 1, "end": 2, "label": 3}
    raise AbnError(f"{path} has no header row with the columns video, start and end (in seconds). Add or rename them.")


class _Times:
    """Reads times, knowing from the whole file whether '1,234' has a decimal mark or a thousands mark."""

    def __init__(self, cells: list[str], delimiter: str) -> None:
        clear = [cell for cell in cells if not _MAY_BE_THOUSANDS.fullmatch(cell)]
        self._marks = {found[-1] for cell in clear if (found := re.findall("[.,]", cell))}
        self._marks = self._marks or {",": {"."}, ";": {","}}.get(delimiter, set())

    def seconds(self, cell: str, where: str) -> float:
        text = re.sub(r"(?<=\d) ?(s|secs?|seconds)$|[ ']", "", normalize("NFKC", cell).lower()).replace("\u2212", "-")
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = clock.groups()
            return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))
        if doubtful := _MAY_BE_THOUSANDS.fullmatch(text):
            if self._marks != {doubtful[1]}:
                raise AbnError(f"{where}: {cell!r} could be decimals or thousands. Remove the thousands separators.")
        elif grouped := re.fullmatch(r"[-+]?\d{1,3}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+", text):
            text = text.replace(grouped[1], "")
        try:
            if _NUMBER.fullmatch(text):
                return float(text.replace(",", "."))
        except ValueError:
            pass
        raise AbnError(f"{where}: {cell!r} is not a time. Write seconds, mm:ss.f or h:mm:ss.f.")


def read_spreadsheet(path: Path) -> dict[str, VideoTruth]:
    text = read_text(path)
    try:
        delimiter, header_line, columns = _find_layout(text, path)
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise AbnError(f"{path} is not a CSV file: {error}. Look for a quote that is never closed.") from None
    header = next((cells for line, cells in rows if line == header_line), [])
    records = []
    for line, cells in rows:
        if line <= header_line or cells == header or (cells[0].startswith("#") and not any(map(_is_time, cells))):
            continue
        if header and any(cells[len(header) :]):
            raise AbnError(f"{path}, row {line}: more cells than headings. Quote cells that hold a {delimiter!r}.")
        record = {key: cells[index] if index < len(cells) else "" for key, index in columns.items()}
        if len(cells) <= max(columns["start"], columns["end"]):
            raise AbnError(f"{path}, row {line}: no start and end cells. Complete the row or remove it.")
        records.append((f"{path}, row {line}", record))
    times = _Times([each.get(key, "") for _, each in records for key in ("start", "end", "duration")], delimiter)
    videos: dict[str, VideoTruth] = {}
    for where, record in records:
        if not record["video"]:
            raise AbnError(f"{where}: no video name. Fill it in on every row.")
        subset = subset_name(record["subset"], where) if record.get("subset") else None
        truth = videos.setdefault(record["video"], VideoTruth(where, subset))
        if subset != truth.subset:
            raise AbnError(f"{where}: {record['video']} has another subset at {truth.where}. Give it one.")
        if record.get("duration"):
            truth.duration_seconds = times.seconds(record["duration"], where)
        if record["start"] or record["end"]:  # both blank lists a video in which nothing happens
            start, end = (times.seconds(record[key], where) for key in ("start", "end"))
            truth.add(start, end, record.get("label", ""), where)
    return videos
