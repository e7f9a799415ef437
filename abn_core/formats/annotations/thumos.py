"""THUMOS's text files: one `<Class>_<subset>.txt` a class, each line `video start end`."""

import re

from abn_core.errors import AnnotationError
from abn_core.formats.annotations.records import Videos, VideoTruth, subset_name
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.words import tidy

_FIRST_LINE = re.compile(r"\s*(\S[^\r\n,;]*[ \t][-\d.]+[ \t]+[-\d.]+[ \t]*([\r\n]|$)|$)")


def recognises(file: AnnotationFile) -> bool:
    return "_" in file.path.stem and bool(_FIRST_LINE.match(file.text[:1000]))


def read(file: AnnotationFile) -> Videos:
    label, _, suffix = file.path.stem.rpartition("_")
    subset, videos = subset_name(suffix, str(file.path)), Videos()
    for number, line in enumerate(file.text.splitlines(), start=1):
        where = f"{file.path}, row {number}"
        if not line.strip():
            continue
        try:
            name, start, end = line.strip().rsplit(maxsplit=2)
            videos.setdefault(name, VideoTruth(where, subset)).add(float(start), float(end), tidy(label), where)
        except ValueError:
            raise AnnotationError(f"{where}: expected `video start end`, in seconds, not {line[:60]!r}.") from None
    return videos
