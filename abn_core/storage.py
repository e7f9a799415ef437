"""Reading users' files within limits, and writing so that a crash leaves the old or the new, never a mix."""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import webencodings
from filelock import FileLock

from abn_core.errors import AbnError
from abn_core.limits import MAX_TEXT_FILE_BYTES

_SEAL_FILE = ".abn-seal"
_ABANDONED_SECONDS = 3600


def cache_directory() -> Path:
    directory = Path(os.environ.get("ABN_CACHE") or platformdirs.user_cache_dir("abn-serve")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def digest(*parts: str | bytes) -> str:
    """Sixteen hex digits that identify `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(os.fsencode(part)).digest())
    return hasher.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check_size(path: Path, limit_bytes: int) -> None:
    if not path.is_file():
        raise AbnError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if path.stat().st_size > limit_bytes:
        raise AbnError(f"{path} is over the limit of {limit_bytes >> 20} MB. Split it, or check the path.")


def read_text(path: Path, limit_bytes: int = MAX_TEXT_FILE_BYTES) -> str:
    check_size(path, limit_bytes)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")  # UTF-16 too, by its mark
    except UnicodeDecodeError as error:
        raise AbnError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8 (Excel: 'CSV UTF-8').") from None
    if "\0" in text:
        raise AbnError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8 (Excel: 'CSV UTF-8').")
    return text


def read_json(path: Path, limit_bytes: int = MAX_TEXT_FILE_BYTES) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        unique = dict(pairs)
        if len(unique) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            repeated = next(key for index, key in enumerate(keys) if key == keys[index + 1])
            raise AbnError(f"{path} has the key {repeated!r} twice in one object. Merge the two entries.")
        return unique

    try:
        return json.loads(read_text(path, limit_bytes), object_pairs_hook=refuse_repeats)
    except (ValueError, RecursionError) as error:
        raise AbnError(f"{path} is not valid JSON, or is cut short: {error}.") from None


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only if the block finishes."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".abn-{secrets.token_hex(6)}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def refuse_foreign_file(path: Path, signature: bytes) -> None:
    """Lets an output replace only an empty file or one that carries `signature` near its start."""
    if path.is_dir():
        raise AbnError(f"{path} is a folder. Give a file name.")
    if path.exists() and not path.is_file():
        raise AbnError(f"{path} is not a regular file. Leave out --output to write to standard output.")
    if path.exists():
        with path.open("rb") as file:
            head = file.read(1024)
        if head and signature not in head:
            raise AbnError(f"{path} exists and ABN Serve did not write it. Remove it or choose another path.")


def _sibling(directory: Path, role: str) -> Path:
    return directory.with_name(f".{directory.name}.abn-{role}")


def settled(directory: Path) -> Path:
    """Where `directory`'s content is: a kill between the two renames of a swap leaves it set aside."""
    previous = _sibling(directory.resolve(), "previous")
    return previous if not directory.exists() and previous.is_dir() else directory


@contextmanager
def replacing_directory(directory: Path, is_replaced: Callable[[str], bool]) -> Iterator[Path]:
    """Yields a scratch folder that takes the place of `directory`; entries that are not replaced move along."""
    directory = directory.resolve()
    if directory.exists() and not directory.is_dir():
        raise AbnError(f"{directory} is a file. Give a folder.")
    if os.path.ismount(directory) or directory in (Path.cwd(), *Path.cwd().parents):
        raise AbnError(f"{directory} is a mount point or holds the working folder. Give a folder inside it.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    scratch, previous = _sibling(directory, "next"), _sibling(directory, "previous")
    with FileLock(cache_directory() / "locks" / digest(str(directory))):
        try:
            if settled(directory) == previous:
                previous.rename(directory)
            for leftover in (scratch, previous):
                shutil.rmtree(leftover, ignore_errors=True)
            scratch.mkdir()
            yield scratch
            if directory.exists():
                link_tree(directory, scratch, skip=is_replaced)
                directory.rename(previous)
            scratch.rename(directory)
        finally:
            if settled(directory) == previous:
                previous.rename(directory)
            for leftover in (scratch, previous):
                shutil.rmtree(leftover, ignore_errors=True)


def link_tree(source: Path, target: Path, skip: Callable[[str], bool]) -> None:
    """Hard-links `source` into `target`, less the top-level entries that `skip` names."""
    shutil.copytree(
        source,
        target,
        symlinks=True,
        copy_function=os.link,
        dirs_exist_ok=True,
        ignore=lambda folder, names: [name for name in names if Path(folder) == source and skip(name)],
    )


def tree_stamp(root: Path) -> str:
    """Changes whenever a file at or under `root` is written, added or removed."""
    files = sorted(path for path in (root, *root.rglob("*")) if path.is_file() and path.name != _SEAL_FILE)
    files = [path for path in files if path.suffix != ".pyc"]
    return digest(*(f"{path.relative_to(root)} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files))


def seal(folder: Path, key: str) -> None:
    """Marks a cache folder as complete, and as made from `key`."""
    write_text(folder / _SEAL_FILE, digest(key, tree_stamp(folder)))


def is_sealed(folder: Path, key: str) -> bool:
    path = folder / _SEAL_FILE
    return path.is_file() and path.read_bytes() == digest(key, tree_stamp(folder)).encode()


def remove_partial_files(folder: Path) -> None:
    """Clears what killed runs left of `atomic_file`. Recent ones may belong to a run that is still going."""
    for path in folder.glob(".abn-*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
