"""From the paths on a command line to named input files."""

import filecmp
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from abn_core.errors import AbnError
from abn_core.formats.annotations.records import VIDEO_SUFFIXES
from abn_core.formats.features import FeatureSource, find_features
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.support.folders import visible_files

_STAMPED_BYTES = 1 << 16


@dataclass(frozen=True)
class Input:
    key: str  # its name in results, and of the files written for it
    path: Path
    features: FeatureSource | None = None

    def stamp(self) -> str:
        """Changes when the file does. Its ends are read too, as a copy can keep the size and the time."""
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
            raise AbnError(
                f"{target} belongs to {earlier}, not {self.path}. Give both in one call, or another --output."
            )


def _keys(paths: list[Path]) -> list[str]:
    """The stem where that is unique, even on a disk that ignores case; else as much of the path as it takes."""
    if not paths:
        return []
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    forms: list[Callable[[Path], str]] = [
        lambda path: path.stem,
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


def find_inputs(given: Sequence[Path], reads_video: bool = True, skipped_folder: Path | None = None) -> list[Input]:
    found: dict[Path, tuple[Path, FeatureSource | None]] = {}
    for path in given:
        if not path.is_dir():
            files = [(path, None if reads_video else FeatureSource(path))]
        elif reads_video:
            videos = [each for each in visible_files(path, VIDEO_SUFFIXES) if not _is_typescript(each)]
            own = skipped_folder.resolve() if skipped_folder and skipped_folder.resolve() != path.resolve() else None
            files = [(each, None) for each in videos if own not in each.resolve().parents]
            if not files:
                raise AbnError(f"{path} holds no video. Folders are searched for {' '.join(VIDEO_SUFFIXES)}.")
            log.info("Found %d videos in %s.", len(files), path)
        else:
            files = [(source.path, source) for source in find_features(path).values()]
        for file, source in files:
            found.setdefault(file.absolute(), (file, source))
    keys = _keys([file for file, _ in found.values()])
    return [Input(key, file, source) for key, (file, source) in zip(keys, found.values(), strict=True)]
