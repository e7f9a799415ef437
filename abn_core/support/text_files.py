"""Reads users' text files, within limits."""

import json
import zipfile
from pathlib import Path
from typing import Any

import webencodings

from abn_core.errors import AbnError
from abn_core.limits import MAX_TEXT_FILE_BYTES


def check_size(path: Path, limit_bytes: int) -> None:
    if not path.is_file():
        raise AbnError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if path.stat().st_size > limit_bytes:
        raise AbnError(f"{path} is over the limit of {limit_bytes >> 20} MB. Split it, or check the path.")


def unpacked_bytes(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(part.file_size for part in archive.infolist())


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
