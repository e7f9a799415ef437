"""A folder of numbered pictures, read as one bare stream."""

import bisect
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abn_core.errors import VideoError, name_some

_NUMBERED = re.compile(r"(?!\.|flow_|[xy]_)(.*?)(\d+)(\.jpe?g|\.png)", re.IGNORECASE)  # rawframes keep flow beside them


def folders_of_frames(files: Iterable[Path]) -> list[Path]:
    """Those that hold two or more."""
    parents = itertools.groupby(sorted(each.parent for each in files if _NUMBERED.fullmatch(each.name)))
    return [folder for folder, frames in parents if len(list(frames)) > 1]


def numbered_frames(folder: Path) -> list[Path]:
    series: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path in folder.iterdir():
        if found := _NUMBERED.fullmatch(path.name):
            series[f"{found[1]}N{found[3].lower()}"].append((int(found[2]), path))
    if len(series) != 1:
        found_text = f"the series {name_some(sorted(series))}" if series else "no numbered JPEG or PNG frames"
        raise VideoError(f"{folder} is a folder with {found_text}. Give a video, or one series of frames.")
    numbers, paths = zip(*sorted(*series.values()), strict=True)
    steps = [second - first for first, second in itertools.pairwise(numbers)]
    if uneven := [at for at, step in enumerate(steps) if step != min(steps) or not step]:
        raise VideoError(
            f"{folder} lacks or repeats a frame after {paths[uneven[0]].name}, so later times are unknown."
        )
    return list(paths)


class JoinedFiles(io.RawIOBase):
    """FFmpeg splits them again by itself, and is never given a name that it would take for a pattern."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths, self._position = paths, 0
        self._starts = list(itertools.accumulate((path.stat().st_size for path in paths), initial=0))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        index = bisect.bisect_right(self._starts, self._position) - 1
        if index == len(self._paths):
            return 0
        with self._paths[index].open("rb") as file:
            file.seek(self._position - self._starts[index])
            count = file.readinto(buffer)
        self._position += count
        return count
