"""EPIC-Kitchens' CSV. An action is its verb and its noun; `--columns label=verb` reads it as a spreadsheet instead."""

from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.annotations.times import Times

_HEADINGS = ("videoid", "starttimestamp", "stoptimestamp", "verb", "verbclass", "noun", "nounclass")


def recognises(file: AnnotationFile) -> bool:
    return bool(file.header_with(*_HEADINGS))


def read(file: AnnotationFile) -> Videos:
    videos, times = Videos(), Times((), ",")
    for where, record in file.records(*_HEADINGS):
        start, end = (times.seconds(record[name], where) for name in ("starttimestamp", "stoptimestamp"))
        label = f"{record['verb']} {record['noun']}".strip()
        videos.setdefault(record["videoid"], VideoTruth(where)).add(start, end, label, where)
    return videos
