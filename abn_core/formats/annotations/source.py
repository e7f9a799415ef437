"""One annotation file as its readers see it, and what else is known of its videos."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from abn_core.errors import AbnError, AnnotationError
from abn_core.formats.annotations.columns import TOTAL, parse_columns, plain_heading
from abn_core.formats.features import find_features, video_facts
from abn_core.formats.video_names import VideoFacts, match_names
from abn_core.formats.words import tidy
from abn_core.support.tables import DELIMITERS, Row, as_table_text, first_rows, likely_delimiter, read_rows
from abn_core.support.text_files import read_json, read_text
from abn_core.support.workbooks import WORKBOOK_SUFFIX, sheet_rows

Record = dict[str, str]  # cells by `plain_heading`


@dataclass(frozen=True)
class Hints:
    """What a file may leave unsaid."""

    columns: str | None = None  # as in `label=verb,subset=partition`
    frames_per_second: float | None = None
    videos: Callable[[], Mapping[str, VideoFacts]] = dict  # called only if it is needed

    def facts(self, names: Iterable[str]) -> dict[str, VideoFacts]:
        known = self.videos()
        return {name: known[key] for name, key in match_names(names, known).items()}


def hints_from(features: Path, columns: str | None, frames_per_second: float | None) -> Hints:
    return Hints(columns, frames_per_second, cache(lambda: video_facts(find_features(features))))


class AnnotationFile:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.hints, self.suffix = path, hints, path.suffix.lower()
        self.asked = parse_columns(hints.columns)

    @cached_property
    def document(self) -> Any:
        return read_json(self.path)

    @cached_property
    def text(self) -> str:
        if self.suffix == WORKBOOK_SUFFIX:
            return as_table_text(sheet_rows(self.path, self.asked.get("sheet")))
        return read_text(self.path)

    @cached_property
    def _top_rows(self) -> list[tuple[str, Row, set[str]]]:
        """Under each delimiter, the likeliest first, with their cells as headings. Every form asks for these."""
        found = []
        for delimiter in dict.fromkeys((likely_delimiter(self.text, self.path), *DELIMITERS)):
            with suppress(AbnError):
                rows = first_rows(self.text, delimiter, self.path)
                found += [(delimiter, row, set(map(plain_heading, row.cells))) for row in rows]
        return found

    def header_with(self, *headings: str) -> tuple[str, Row] | None:
        """The delimiter and the row, if one near the top has all these."""
        return next(((delimiter, row) for delimiter, row, names in self._top_rows if names.issuperset(headings)), None)

    def records(self, *headings: str) -> Iterator[tuple[str, Record]]:
        """Each row under that header, with where it stands."""
        found = self.header_with(*headings)
        assert found
        delimiter, header = found
        names = list(map(plain_heading, header.cells))
        for row in read_rows(self.text, delimiter, self.path):
            cells, where = list(map(tidy, row.cells)), f"{self.path}, row {row.line}"
            is_note = cells[0].startswith("#") and not any(cells[1:])
            if row.line <= header.line or is_note or row.cells == header.cells or TOTAL.fullmatch(cells[0].lower()):
                continue
            if any(cells[len(names) :]):
                raise AnnotationError(f"{where}: more cells than headings. Quote cells that hold a {delimiter!r}.")
            if len(cells) == 1:
                raise AnnotationError(f"{where}: {cells[0][:60]!r} is no row of the table. Remove it.")
            yield where, dict(zip(names, cells + [""] * len(names), strict=False))
