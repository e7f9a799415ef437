"""Writes so that a crash leaves the old or the new, never a mix."""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from abn_core.errors import DISK_FULL, AbnError
from abn_core.support.cache_folder import lock_for

_ABANDONED_SECONDS = 3600


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, names no file, or only our scratch file. This names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL or (error.errno and ".abn-" in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only if the block finishes."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".abn-{secrets.token_hex(6)}.partial")
    try:
        with naming_failures(path):
            yield scratch
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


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
    with lock_for(directory), naming_failures(directory):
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


def remove_partial_files(folder: Path) -> None:
    """Clears what killed runs left of `atomic_file`. Recent ones may belong to a run that is still going."""
    for path in folder.glob(".abn-*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
