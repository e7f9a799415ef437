"""Decides whether an output may replace a file."""

from pathlib import Path

from abn_core.errors import AbnError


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
