"""Decides whether an output may replace a file."""

import re
from collections.abc import Iterable
from pathlib import Path

from abn_core.errors import OutputError

_HEAD_BYTES = 1024


def is_of_kind(path: Path, kind: re.Pattern[bytes]) -> bool:
    with path.open("rb") as file:
        return bool(kind.match(file.read(_HEAD_BYTES)))


def refuse_foreign_file(path: Path, kind: re.Pattern[bytes], inputs: Iterable[Path | None] = ()) -> None:
    """Lets an output replace only an empty file, or an earlier one of its own `kind` that this run does not read.

    `kind` must match the file from its first byte.
    """
    if path.is_dir():
        raise OutputError(f"{path} is a folder. Give a file name.")
    if not path.exists():
        return
    if not path.is_file():
        raise OutputError(f"{path} is not a regular file. Leave out --output to write to standard output.")
    if any(each and each.exists() and path.samefile(each) for each in inputs):
        raise OutputError(f"{path} is an input of this run. Choose another path for the output.")
    if path.stat().st_size and not is_of_kind(path, kind):
        raise OutputError(f"{path} exists and ABN Serve did not write it as this kind of output. Choose another path.")
