"""From the paths on a command line to named input files."""

import filecmp
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from abn_client.video.frame_folders import folders_of_frames
from abn_core.errors import OutputError, UsageError, VideoError
from abn_core.formats.features import FeatureOrder, FeatureSource, find_features, is_extracted
from abn_core.formats.video_names import VIDEO_SUFFIXES
from abn_core.support.cache_folder import tree_stamp
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.support.folders import count_by_suffix, visible_files

_STAMPED_BYTES = 1 << 16


@dataclass(frozen=True)
class Input:
    key: str  # its name in results, and of the files written for it
    path: Path
    features: FeatureSource | None = None

    def stamp(self) -> str:
        """Changes when the file does. Its ends are read too, as a copy can keep the size and the time."""
        if self.path.is_dir():
            return tree_stamp(self.path)
        try:
            status = self.path.stat()
            with self.path.open("rb") as file:
                head = file.read(_STAMPED_BYTES)
                file.seek(max(0, status.st_size - _STAMPED_BYTES))
                return digest(f"{status.st_size} {status.st_mtime_ns}", head, file.read())
        except OSError:
            return ""  # reading it will report why

    def refuse_to_replace(self, target: Path, earlier_source: str) -> None:
        """`target` was written for `earlier_source`. Unless that has moved or is a copy, it is a namesake's."""
        earlier = Path(earlier_source)
        if earlier.is_file() and self.path.is_file() and not filecmp.cmp(earlier, self.path):
            raise OutputError(
                f"{target} belongs to {earlier}, not {self.path}. Give both in one call, or another --output."
            )


def _keys(paths: list[Path]) -> list[str]:
    """The stem where that is unique, even on a disk that ignores case; else as much of the path as it takes."""
    if not paths:
        return []
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    forms: list[Callable[[Path], str]] = [
        lambda path: path.resolve().name if path.is_dir() else path.stem,
        lambda path: path.absolute().relative_to(root).with_suffix("").as_posix().replace("..", "_"),
        lambda path: path.absolute().relative_to(root).as_posix().replace("..", "_"),
        lambda path: f"{path.name}-{digest(str(path.resolve()))}",
    ]
    keys = list(map(forms[0], paths))
    for form in forms[1:]:
        counts = Counter(key.casefold() for key in keys)
        keys = [form(path) if counts[key.casefold()] > 1 else key for key, path in zip(keys, paths, strict=True)]
    return keys


def _is_typescript(path: Path) -> bool:
    if path.suffix.lower() not in (".ts", ".mts"):
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return bool(head) and not {0, 0xFF} & set(head)


def _videos_in(folder: Path, is_skipped: Callable[[Path], bool], frames_per_second: float | None) -> list[Path]:
    videos, others = [], []
    for path in visible_files(folder):
        if path.suffix.lower() not in VIDEO_SUFFIXES or (path.is_file() and _is_typescript(path)):
            others.append(path)
        elif not is_skipped(path):
            videos.append(path)
    if not videos and (extracted := [path for path in others if is_extracted(path)]):
        log.info("Found the features of %d videos in %s.", len(extracted), folder)
        return extracted
    # Beside videos, numbered pictures are more likely thumbnails than frames.
    if not videos and (videos := folders_of_frames(others)):
        if not frames_per_second:
            raise UsageError(f"{folder} holds no video, but numbered frames, which carry no times. Give --frame-rate.")
        taken = set(videos)
        others = [path for path in others if path.parent not in taken]
    passed_over = (
        f" Passed over {len(others)} other files ({count_by_suffix(others)}); name one to try it." if others else ""
    )
    if not videos:
        raise VideoError(f"{folder} holds no video.{passed_over} Folders are searched for {' '.join(VIDEO_SUFFIXES)}.")
    log.info("Found %d videos in %s.%s", len(videos), folder, passed_over)
    return videos


def find_inputs(
    given: Sequence[Path], frames_per_second: float | None = None, is_skipped: Callable[[Path], bool] = lambda _: False
) -> list[Input]:
    """`is_skipped` applies to what is found in folders, and not to a file that is named."""
    files = [
        each
        for path in given
        for each in (_videos_in(path, is_skipped, frames_per_second) if path.is_dir() else [path])
    ]
    paths = list({path.absolute(): path for path in files}.values())
    return list(map(Input, _keys(paths), paths))


def find_feature_inputs(given: Sequence[Path], order: FeatureOrder | None) -> list[Input]:
    sources: dict[Path, FeatureSource] = {}
    for path in given:
        found = find_features(path, order).values() if path.is_dir() else [FeatureSource(path, order=order)]
        sources |= {source.path.absolute(): source for source in found}
    # A pair of rgb and flow files is named without the ending that tells them apart.
    names = [
        path.with_stem(path.stem.removesuffix("_rgb")) if each.flow_path else path for path, each in sources.items()
    ]
    return [Input(key, each.path, each) for key, each in zip(_keys(names), sources.values(), strict=True)]
