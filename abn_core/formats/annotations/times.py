"""Times as people type them into cells."""

import re
from collections.abc import Iterable
from contextlib import suppress
from unicodedata import normalize

from abn_core.errors import AbnError

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_UNIT_OR_SPACING = re.compile(r"(?<=\d) ?(s|secs?|seconds)$|[ ']")


def _bare(cell: str) -> str:
    return _UNIT_OR_SPACING.sub("", normalize("NFKC", cell).lower()).replace("\u2212", "-")


def is_time(cell: str) -> bool:
    text = _bare(cell)
    return bool(_CLOCK.fullmatch(text) or _NUMBER.fullmatch(text))


class Times:
    """Reads times, knowing from the whole file whether '1,234' has a decimal mark or a thousands mark."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        clear = (cell for cell in map(_bare, cells) if not _MAY_BE_THOUSANDS.fullmatch(cell))
        self._marks = {found[-1] for cell in clear if (found := re.findall("[.,]", cell))}
        self._marks = self._marks or {"," if delimiter == ";" else "."}

    def seconds(self, cell: str, where: str) -> float:
        text = _bare(cell)
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = clock.groups()
            return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))
        if doubtful := _MAY_BE_THOUSANDS.fullmatch(text):
            if self._marks != {doubtful[1]}:
                raise AbnError(f"{where}: {cell!r} could be decimals or thousands. Remove the thousands separators.")
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if _NUMBER.fullmatch(text):
            with suppress(ValueError):
                return float(text.replace(",", "."))
        raise AbnError(f"{where}: {cell!r} is not a time. Write seconds, mm:ss.f or h:mm:ss.f.")
