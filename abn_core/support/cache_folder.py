"""The cache folder, and seals that tell whether an entry in it is whole and current."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from abn_core.support.digests import digest

_SEAL_FILE = ".abn-seal"


def cache_directory() -> Path:
    directory = Path(os.environ.get("ABN_CACHE") or platformdirs.user_cache_dir("abn-serve")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def tree_stamp(root: Path) -> str:
    """Changes whenever a file at or under `root` is written, added or removed."""
    files = sorted(path for path in (root, *root.rglob("*")) if path.is_file() and path.name != _SEAL_FILE)
    files = [path for path in files if path.suffix != ".pyc"]
    return digest(*(f"{path.relative_to(root)} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files))


def seal(folder: Path, key: str) -> None:
    """Marks a cache folder as complete, and as made from `key`."""
    (folder / _SEAL_FILE).write_text(digest(key, tree_stamp(folder)), encoding="utf-8")


def is_sealed(folder: Path, key: str) -> bool:
    path = folder / _SEAL_FILE
    return path.is_file() and path.read_bytes() == digest(key, tree_stamp(folder)).encode()


def _keep_newest(folder: Path, limit_bytes: int) -> None:
    """Removes the sealed entries of `folder` that were used longest ago, until the rest fit."""
    total_bytes = 0
    with suppress(FileNotFoundError):  # another process is doing the same
        entries = sorted(folder.glob(f"*/{_SEAL_FILE}"), key=lambda path: -path.stat().st_mtime)
        for entry in (path.parent for path in entries):
            if total_bytes > limit_bytes:
                shutil.rmtree(entry, ignore_errors=True)
            else:
                total_bytes += sum(path.stat().st_size for path in entry.rglob("*"))


def lock_for(path: Path) -> FileLock:
    return FileLock(cache_directory() / "locks" / digest(str(path)))


@contextmanager
def cache_entry(folder: Path, key: str, limit_bytes: int) -> Iterator[bool]:
    """Yields whether `folder` is whole and made from `key`. If not, the block must make it, while others wait."""
    folder.parent.mkdir(exist_ok=True)
    with lock_for(folder / _SEAL_FILE):  # not the folder's own, which whatever fills it may take
        if is_sealed(folder, key):
            os.utime(folder / _SEAL_FILE)  # marks it as used
            yield True
        else:
            shutil.rmtree(folder, ignore_errors=True)
            yield False
            seal(folder, key)
            _keep_newest(folder.parent, limit_bytes)
