"""BORIS's tabular and aggregated exports. An observation's media files play one after another, on one clock."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from abn_core.errors import AnnotationError, name_some
from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile, Record
from abn_core.formats.annotations.times import Times
from abn_core.support.console import log

_AGGREGATED = ("behavior", "behaviortype", "start", "stop")
_TABULAR, _NEWER_TABULAR = ("behavior", "subject", "time", "status"), ("behavior", "behaviortype", "time")
_MEDIA = ("mediafilename", "mediafilepath", "mediafile")
_PREAMBLE_OFFSET = re.compile(r'^"?Time offset \(s\)"?[,;\t]"?(-?[\d.]+)', re.MULTILINE)
_ROUNDING_SECONDS = 0.5
_TIMES = Times((), ",")

Rows = list[tuple[str, Record]]


@dataclass(frozen=True)
class _State:
    start: float
    end: float
    behavior: str
    where: str


def _headings(file: AnnotationFile) -> tuple[str, ...] | None:
    return next((each for each in (_AGGREGATED, _TABULAR, _NEWER_TABULAR) if file.header_with(*each)), None)


def recognises(file: AnnotationFile) -> bool:
    return bool(_headings(file))


def _seconds(cell: str, where: str) -> float:
    """BORIS writes three decimals and no thousands, so a comma is a spreadsheet's decimal mark."""
    return _TIMES.seconds(cell if "." in cell else cell.replace(",", "."), where)


def _kind(record: Record) -> str:
    return (record.get("status") or record.get("behaviortype") or "").upper()


def _aggregated_states(rows: Rows) -> Iterator[_State]:
    for where, record in rows:
        start, end = (_seconds(record[name], where) for name in ("start", "stop"))
        yield _State(start, end, record["behavior"], where)


def _tabular_states(rows: Rows) -> Iterator[_State]:
    begun: dict[tuple[str, ...], tuple[float, str]] = {}
    for where, record in rows:
        modifiers = (value for name, value in record.items() if name.startswith("modifier"))
        key, seconds = (
            (record.get("subject", ""), record["behavior"], *modifiers),
            _seconds(record["time"], where),
        )
        if _kind(record) == "START" and key not in begun:
            begun[key] = seconds, where
        elif _kind(record) == "STOP" and key in begun:
            start, start_row = begun.pop(key)
            yield _State(start, seconds, record["behavior"], start_row)
        else:
            raise AnnotationError(f"{where}: {_kind(record)!r} is out of turn. Check the state events in BORIS.")
    if begun:
        raise AnnotationError(f"{name_some([row for _, row in begun.values()])}: no STOP. Close the state in BORIS.")


def _media_seconds(file: AnnotationFile, rows: Rows) -> dict[str, float]:
    """The observation's files in order, with their lengths. That of a lone one is not needed."""
    where, first = rows[0]
    if first.get("source") and first.get("mediaduration"):  # of the first player; the others show the same time
        names = re.sub(r"^player #\d+: ?", "", first["source"].split("|")[0], flags=re.IGNORECASE).split(";")
        lengths = first["mediaduration"].split("|")[0].split(";")
        if len(names) == len(lengths) > 1:
            return {name.strip(): _seconds(each.strip(), where) for name, each in zip(names, lengths, strict=True)}
    in_time = sorted(rows, key=lambda row: _seconds(row[1].get("time") or row[1]["start"], row[0]))
    names = list(dict.fromkeys(next((record[key] for key in _MEDIA if record.get(key)), "") for _, record in in_time))
    if not all(names):
        raise AnnotationError(f"{where}: not every event of this observation names its media file. Export it again.")
    if len(names) == 1:
        return {names[0]: float("inf")}
    facts, total = file.hints.facts(names), first.get("totallength")
    lengths_agree = not total or abs(sum(each.seconds for each in facts.values()) - _seconds(total, where)) < (
        _ROUNDING_SECONDS * len(names)
    )
    if len(facts) < len(names) or not lengths_agree:
        raise AnnotationError(
            f"{where}: {name_some(names)} share one clock, and it takes the length of every file in the observation "
            "to part them. Give --features that hold them all, or export from BORIS 8 or later."
        )
    return {name: facts[name].seconds for name in names}


def _refuse_time_offset(file: AnnotationFile, rows: Rows) -> None:
    stated = [*_PREAMBLE_OFFSET.findall(file.text[:10_000]), rows[0][1].get("timeoffset", "")]
    if any(each.strip("-0.,") for each in stated):
        raise AnnotationError(f"{rows[0][0]}: the observation has a time offset. Set it to 0, and export it again.")


def read(file: AnnotationFile) -> Videos:
    headings, observations, videos = _headings(file), defaultdict[str, Rows](list), Videos()
    assert headings
    for where, record in file.records(*headings):
        observations[record.get("observationid", "")].append((where, record))
    points = 0
    for rows in observations.values():
        _refuse_time_offset(file, rows)
        lasting = [row for row in rows if not _kind(row[1]).startswith("POINT")]
        states = list(_aggregated_states(lasting) if headings is _AGGREGATED else _tabular_states(lasting))
        lengths, points = _media_seconds(file, rows), points + len(rows) - len(lasting)
        for (name, seconds), offset in zip(
            lengths.items(), itertools.accumulate(lengths.values(), initial=0.0), strict=False
        ):
            if name in videos:
                raise AnnotationError(
                    f"{name} is in two observations: {videos[name].where} and {rows[0][0]}. Export one."
                )
            videos[name] = truth = VideoTruth(rows[0][0])
            for state in (each for each in states if each.start < offset + seconds and each.end > offset):
                truth.add(max(state.start - offset, 0), min(state.end - offset, seconds), state.behavior, state.where)
    if points:
        log.warning("%s: %d point events have no length and are left out.", file.path, points)
    return videos
