"""Lists the files that a user sees in a folder, and names files that are written there."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

from abn_core.errors import name_some
from abn_core.support.console import log
from abn_core.support.digests import digest

_MAX_NAME_BYTES = 255
SHORTENED_NAME = re.compile(r"~[0-9a-f]{16}$")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def visible_files(folder: Path) -> list[Path]:
    """At any depth, through links to folders too. A folder that two paths reach is listed once."""

    def report(error: OSError) -> None:
        log.warning("%s is passed over: %s.", error.filename, error.strerror)

    found, seen, roots = list[Path](), set[Path](), deque([folder])
    while roots:  # links wait their turn, so that a real folder keeps its own name
        for parent, folders, files in os.walk(roots.popleft(), onerror=report):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            links = [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
            roots += [link for link in links if not folder.resolve().is_relative_to(link.resolve())]
            found += [Path(parent, name) for name in files if not _is_hidden(name)]
    return sorted(found)


def count_by_suffix(paths: Iterable[Path]) -> str:
    """Such as '3 .txt, 1 .jpg'."""
    counts = Counter(path.suffix.lower() or "with no suffix" for path in paths)
    return name_some([f"{count} {suffix}" for suffix, count in counts.most_common()], 8)


def fitted_path(folder: Path, key: str, ending: str) -> Path:
    """`folder / (key + ending)`. A name too long for a disk is cut, and ends in a digest that keeps it apart."""
    parent, _, name = key.rpartition("/")
    room = _MAX_NAME_BYTES - len(os.fsencode(ending))
    if len(os.fsencode(name)) > room:
        mark = f"~{digest(name)}"
        name = os.fsencode(name)[: room - len(mark)].decode(errors="ignore") + mark
    return folder / parent / (name + ending)
