"""Times as people type them into cells."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from unicodedata import normalize

from abn_core.errors import AnnotationError

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_PLAIN = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_DIGITS_TO_ONES = str.maketrans("23456789", "11111111")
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
        self._cells, self._delimiter = list(cells), delimiter

    @cached_property
    def _marks(self) -> set[str]:
        if self._delimiter != ";" and "," not in "".join(self._cells):
            return {"."}
        # Digits say nothing about the marks, so a million times come down to a few shapes.
        shapes = {cell.translate(_DIGITS_TO_ONES) for cell in self._cells}
        bare = (cell for cell in map(_bare, shapes) if not _MAY_BE_THOUSANDS.fullmatch(cell))
        marks = {found[-1] for cell in bare if (found := re.findall("[.,]", cell))}
        return marks or {"," if self._delimiter == ";" else "."}

    def seconds(self, cell: str, where: str) -> float:
        if _PLAIN.fullmatch(cell) and (cell[-4:-3] != "." or self._marks == {"."}):
            return float(cell)
        text = _bare(cell)
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = clock.groups()
            return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))
        if doubtful := _MAY_BE_THOUSANDS.fullmatch(text):
            if self._marks != {doubtful[1]}:
                raise AnnotationError(
                    f"{where}: {cell!r} could be decimals or thousands. Remove the thousands separators."
                )
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if _NUMBER.fullmatch(text):
            with suppress(ValueError):
                return float(text.replace(",", "."))
        raise AnnotationError(f"{where}: {cell!r} is not a time. Write seconds, mm:ss.f or h:mm:ss.f.")
