"""Short names for contents."""

import hashlib
import os
from pathlib import Path


def digest(*parts: str | bytes) -> str:
    """Sixteen hex digits that identify `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(os.fsencode(part)).digest())
    return hasher.hexdigest()[:16]


def source_digest(*folders: Path) -> str:
    """Of the Python files under `folders`, wherever they are installed."""
    return digest(*(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
