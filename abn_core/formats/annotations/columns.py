"""Finds which column of a spreadsheet holds what, from its headings or from `--columns`."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from abn_core.errors import AbnError, AnnotationError, UsageError, name_some
from abn_core.formats.annotations.times import is_time
from abn_core.formats.words import LABEL_HEADINGS, tidy
from abn_core.support.tables import DELIMITERS, Row, first_rows, likely_delimiter

_HEADINGS = {
    "video": ("video", "videoid", "videoname", "videofile", "file", "filename", "clip", "path", "name", "id"),
    "start": ("start", "starttime", "starttimestamp", "tstart", "begin", "from", "onset"),
    "end": ("end", "endtime", "endtimestamp", "tend", "stop", "stoptime", "stoptimestamp", "to", "offset"),
    "length": (),  # the segment's, and only when asked for: "length" and "duration" are as often the video's
    "label": (*LABEL_HEADINGS, "behavior", "behaviour", "verb"),
    "subset": ("subset", "split", "set", "partition"),
    "duration": ("videoduration",),
}
_CHOICES = ("sheet", "tier")  # of a workbook, and of an ELAN file
_USUAL_ORDER = ("video", "start", "end", "label")
# Under other headings the usual order applies, but only if the third says that it is an end, and not a length.
_END_IN_OTHER_LANGUAGES = re.compile(
    r"(end|ende|endzeit|eind|einde|fin|fine|fim|final|slut|slutt|loppu|koniec|konec|bitiş|конец|结束|結束|終了|종료)"
    r"(时间|時間|時刻)?"
)
TOTAL = re.compile(r"(grand |sub)?(totale?s?|sum|summe|gesamt|average|mean):?")
_EXAMPLE = '--columns "video=HEADING,start=HEADING,end=HEADING,label=HEADING"'


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: Row | None
    columns: dict[str, int]  # by role

    def title(self, column: int) -> str:
        cells = self.header.cells if self.header else []
        return repr(tidy(cells[column])) if column < len(cells) and tidy(cells[column]) else f"column {column + 1}"


def plain_heading(heading: str) -> str:
    """'Start time (s)' and 'start_sec' are 'starttime' and 'start'."""
    without_unit = re.sub(
        r"[(\[](s|secs?|seconds|[hms:.,f0]{4,})[)\]]|[ _](s|secs?|seconds)$", "", tidy(heading).lower()
    )
    return re.sub(r"[\W_]", "", without_unit)


def parse_columns(text: str | None) -> dict[str, str]:
    """Roles to a heading, to a column's number, or to nothing."""
    asked = {}
    for pair in re.split(r",(?=\s*\w+\s*=)", text) if text else ():
        role, equals, heading = (part.strip() for part in pair.partition("="))
        if not equals or role.lower() not in (*_HEADINGS, *_CHOICES):
            raise UsageError(f"--columns takes ROLE=HEADING pairs, not {pair!r}. The roles are {', '.join(_HEADINGS)}.")
        asked[role.lower()] = heading
    if asked.get("end") and asked.get("length"):
        raise UsageError("--columns takes an end or a length, not both.")
    return asked


def _places(headings: list[str], name: str) -> list[int]:
    if name.isdecimal() and name not in headings:
        return [int(name) - 1] if int(name) else []
    exact = [index for index, each in enumerate(headings) if tidy(each).lower() == tidy(name).lower()]
    return exact or [index for index, each in enumerate(headings) if plain_heading(each) == plain_heading(name) != ""]


def _named_columns(headings: list[str], asked: dict[str, str]) -> dict[str, list[int]]:
    """Each role's places: none if a heading that was asked for is absent, and two if one is repeated."""
    places = {role: _places(headings, name) for role, name in asked.items() if name}
    taken = {index for found in places.values() for index in found}
    plain = ["" if index in taken else plain_heading(each) for index, each in enumerate(headings)]
    for role, names in _HEADINGS.items():
        name = next((each for each in names if each in plain), None)
        if name and role not in asked and not (role == "end" and "length" in places):
            places[role] = [index for index, each in enumerate(plain) if each == name]
    return places


def _is_complete(columns: Collection[str]) -> bool:
    return "video" in columns and "start" in columns and ("end" in columns or "length" in columns)


def _under_known_headings(heads: dict[str, list[Row]], asked: dict[str, str], path: Path) -> Layout | None:
    for delimiter, rows in heads.items():
        for row in rows:
            places = _named_columns(row.cells, asked)
            is_named = any(not asked.get(role, "").isdecimal() for role in places.keys() & {"start", "end", "length"})
            if all(places.values()) and _is_complete(places) and is_named:
                if twice := [row.cells[found[0]] for found in places.values() if len(found) > 1]:
                    raise AnnotationError(
                        f"{path}, row {row.line}: two columns are named {tidy(twice[0])!r}. Remove one."
                    )
                return Layout(delimiter, row, {role: found[0] for role, found in places.items()})
    return None


def _in_usual_order(delimiter: str, rows: list[Row], asked: dict[str, str], path: Path) -> Layout:
    start = int(asked["start"]) - 1 if asked.get("start", "").isdecimal() else 1
    first = next((index for index, row in enumerate(rows) if any(map(is_time, row.cells[start : start + 1]))), None)
    # Above the first time there may also be comments, a title, and videos in which nothing happens.
    above = [row for row in rows[:first] if any(map(tidy, row.cells[start : start + 2])) and row.cells[0][:1] != "#"]
    header = above[0 if first is None else -1] if above else None
    headings = header.cells if header else []
    places = {role: _places(headings, name) for role, name in asked.items() if name}
    found = f" It has {name_some([repr(tidy(each)) for each in headings], 12)}." if header else ""
    if absent := [asked[role] for role, each in places.items() if not each]:
        raise UsageError(f"{path} has no column {absent[0]!r}.{found}")
    columns = {role: each[0] for role, each in places.items()}
    for index, role in enumerate(_USUAL_ORDER):
        if role not in asked and index not in columns.values() and not (role == "end" and "length" in columns):
            columns[role] = index
    if first is None or len(rows[first].cells) < 3 or not _is_complete(columns):
        raise AnnotationError(f"{path} has no columns video, start and end (in seconds).{found} Name them: {_EXAMPLE}.")
    layout = Layout(delimiter, header, columns)
    if header and not asked.keys() & {"end", "length"}:
        third = headings[columns["end"]] if columns["end"] < len(headings) else ""
        if not _END_IN_OTHER_LANGUAGES.fullmatch(plain_heading(third)):
            raise AnnotationError(
                f"{path}, row {header.line}: is {layout.title(columns['end'])} each segment's end, in seconds, or its "
                f'length? Say which with --columns "end={tidy(third)}" or "length={tidy(third)}".{found}'
            )
    return layout


def find_layout(text: str, path: Path, asked: dict[str, str]) -> Layout:
    asked = {role: heading for role, heading in asked.items() if role in _HEADINGS}
    delimiter = likely_delimiter(text, path)
    heads = {delimiter: first_rows(text, delimiter, path)}
    for other in DELIMITERS:  # titles and notes above the table can mislead that count
        with suppress(AbnError):
            heads.setdefault(other, first_rows(text, other, path))
    return _under_known_headings(heads, asked, path) or _in_usual_order(delimiter, heads[delimiter], asked, path)
