"""ActivityNet's JSON."""

from typing import Any

from abn_core.errors import AnnotationError
from abn_core.formats.annotations.records import Videos, VideoTruth, subset_name
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.words import tidy

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def entry_segment(entry: Any) -> tuple[float, float]:
    start, end = entry["segment"]
    if not isinstance(entry["segment"], list) or isinstance(start, bool) or isinstance(end, bool):
        raise TypeError
    return float(start), float(end)


def entry_label(entry: Any) -> str:
    return "" if entry.get("label") is None else tidy(str(entry["label"]))


def taxonomy(file: AnnotationFile) -> list[Any]:
    return file.document.get("taxonomy") or []


def read(file: AnnotationFile) -> Videos:
    """ActivityNet's JSON, and the BMN and ActionFormer dialects of it."""
    path, document = file.path, file.document
    if not isinstance(document, dict) or not isinstance(database := document.get("database", document), dict):
        raise AnnotationError(f'{path} is not an annotation file. Expected {{"database": {{"video": {{...}}}}}}.')
    if "results" in database:
        raise AnnotationError(f"{path} holds predictions, not annotations. Check the order of the files.")
    videos = {}
    for name, video in database.items():
        where = row = f"{path}, video {name}"
        try:
            subset = subset_name(video["subset"], where) if video.get("subset") else None
            duration = video.get("duration", video.get("duration_second"))
            videos[name] = truth = VideoTruth(where, subset)
            if duration is not None:
                truth.set_duration(float(duration), where)
            for number, entry in enumerate(video["annotations"], start=1):
                row = f"{where}, segment {number}"
                truth.add(*entry_segment(entry), entry_label(entry), row)
        except MALFORMED:
            raise AnnotationError(
                f'{row}: expected "annotations": [{{"segment": [start, end]}}], in seconds.'
            ) from None
    return videos
