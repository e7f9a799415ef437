"""Charades' CSV, which packs a video's actions into one cell, and the JSON triples made from it or MultiTHUMOS."""

from abn_core.errors import AnnotationError
from abn_core.formats.annotations.activitynet import MALFORMED
from abn_core.formats.annotations.records import Videos, VideoTruth, subset_name
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.annotations.times import Times
from abn_core.formats.words import tidy

_HEADINGS = ("id", "actions", "length")


def recognises(file: AnnotationFile) -> bool:
    return bool(file.header_with(*_HEADINGS)) and not file.header_with(*_HEADINGS, "start")


def read(file: AnnotationFile) -> Videos:
    videos, times = Videos(), Times((), ",")
    for where, record in file.records(*_HEADINGS):
        if not record["id"] or record["id"] in videos:
            raise AnnotationError(f"{where}: the id {record['id']!r} is blank or repeated. Give each video one row.")
        videos[record["id"]] = truth = VideoTruth(where)
        if record["length"]:
            truth.set_duration(times.seconds(record["length"], where), where)
        for action in filter(str.strip, record["actions"].split(";")):
            if len(parts := action.rsplit(maxsplit=2)) < 3:
                raise AnnotationError(f"{where}: expected `class start end`, not {action!r}.")
            truth.add(times.seconds(parts[1], where), times.seconds(parts[2], where), tidy(parts[0]), where)
    return videos


def recognises_triples(file: AnnotationFile) -> bool:
    first = next(iter(file.document.values()), None) if isinstance(file.document, dict) else None
    return isinstance(first, dict) and "actions" in first and "annotations" not in first


def read_triples(file: AnnotationFile) -> Videos:
    videos = Videos()
    for name, video in file.document.items():
        where = row = f"{file.path}, video {name}"
        try:
            videos[name] = truth = VideoTruth(
                where, subset_name(video["subset"], where) if video.get("subset") else None
            )
            if video.get("duration") is not None:
                truth.set_duration(float(video["duration"]), where)
            for number, action in enumerate(video["actions"], start=1):
                row = f"{where}, segment {number}"
                label, start, end = action
                truth.add(float(start), float(end), tidy(str(label)), row)
        except MALFORMED:
            raise AnnotationError(f'{row}: expected "actions": [[class, start, end]], in seconds.') from None
    return videos
