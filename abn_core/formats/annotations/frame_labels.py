"""One label a frame, in a text file that is named after its video, as MS-TCN and 50 Salads keep them."""

import itertools

from abn_core.errors import AnnotationError
from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.words import tidy

BACKGROUND = ("background", "bg", "sil", "none", "null")


def recognises(file: AnnotationFile) -> bool:
    """Most lines repeat the one before, which the rows of a table do not."""
    lines = [line.strip() for line in file.text.splitlines() if line.strip()]
    return 2 * sum(first == second for first, second in itertools.pairwise(lines)) >= len(lines) > 0


def read(file: AnnotationFile) -> Videos:
    truth, frame = VideoTruth(str(file.path), is_in_frames=True), 0
    for label, run in itertools.groupby(map(tidy, file.text.strip().splitlines())):
        where, count = f"{file.path}, frame {frame + 1}", sum(1 for _ in run)
        if not label or label.startswith("#"):
            raise AnnotationError(f"{where}: {label!r} is no label. Remove the line, or write {BACKGROUND[0]!r}.")
        if label.lower() not in BACKGROUND:
            truth.add(frame, frame + count, label, where)
        frame += count
    truth.frame_count = frame
    return {file.path.stem: truth}
