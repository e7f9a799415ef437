"""A VIA 3 project's temporal segments."""

from typing import Any

from abn_core.errors import AnnotationError, name_some
from abn_core.formats.annotations.activitynet import MALFORMED
from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.words import tidy
from abn_core.support.console import log

_UNNAMED_TIMELINE = "_DEFAULT"


def recognises(file: AnnotationFile) -> bool:
    return isinstance(file.document, dict) and file.document.keys() >= {"project", "file", "metadata"}


def _label(values: dict[str, Any], attributes: dict[str, Any]) -> str:
    """A text attribute holds its value, and any other the ids of its options."""
    words = []
    for key, value in sorted(values.items()):
        options = attributes[key].get("options") or {}
        ids = str(value).split(",")
        words += [options[each] for each in ids] if all(each in options for each in ids) else [str(value)]
    return tidy(" ".join(word for word in words if word != _UNNAMED_TIMELINE))


def read(file: AnnotationFile) -> Videos:
    document, videos, where = file.document, Videos(), str(file.path)
    try:
        names = {view: document["file"][str(each["fid_list"][0])]["fname"] for view, each in document["view"].items()}
        videos = {name: VideoTruth(f"{file.path}, video {name}") for name in names.values()}
        for key, entry in sorted(document["metadata"].items(), key=lambda pair: list(map(float, pair[1]["z"]))):
            where = f"{file.path}, segment {key}"
            if len(entry["z"]) == 2 and not entry.get("xy"):  # the others mark one moment, or a region
                label = _label(entry.get("av") or {}, document["attribute"])
                start, end = map(float, entry["z"])
                videos[names[str(entry["vid"])]].add(start, end, label, where)
    except (*MALFORMED, IndexError):
        raise AnnotationError(f"{where}: not as VIA 3 saves a project. Save it again.") from None
    if empty := [name for name, truth in videos.items() if not truth.labels]:
        log.warning("%s has no segment in %s, so nothing is taken to happen there.", file.path, name_some(empty))
    return videos
