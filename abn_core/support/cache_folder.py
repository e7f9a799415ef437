"""The cache folder, and seals that tell whether an entry in it is whole and current."""

import os
from pathlib import Path

import platformdirs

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
