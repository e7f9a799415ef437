"""THUMOS's folder of text files."""

from pathlib import Path

from abn_core.errors import AbnError
from abn_core.formats.annotations.records import VideoTruth, subset_name
from abn_core.formats.words import tidy
from abn_core.support.console import log
from abn_core.support.folders import visible_files
from abn_core.support.text_files import read_text


def read_thumos(folder: Path) -> dict[str, VideoTruth]:
    """One `<Class>_<subset>.txt` a class, each line `video start end`."""
    videos: dict[str, VideoTruth] = {}
    for path in (each for each in visible_files(folder) if each.suffix.lower() == ".txt"):
        label, _, suffix = path.stem.rpartition("_")
        if not label:
            log.warning("%s is not named <Class>_<subset>.txt, so it is left out.", path)
            continue
        subset = subset_name(suffix, str(path))
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            where = f"{path}, row {number}"
            if not line.strip():
                continue
            try:
                name, start, end = line.strip().rsplit(maxsplit=2)
                videos.setdefault(name, VideoTruth(where, subset)).add(float(start), float(end), tidy(label), where)
            except ValueError:
                raise AbnError(f"{where}: expected `video start end`, in seconds, but found {line[:60]!r}.") from None
    return videos
