"""A JSON list of rows, read as the spreadsheet that it would be."""

from typing import Any

from abn_core.errors import AnnotationError
from abn_core.formats.annotations.records import Videos
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.annotations.spreadsheet import read_table
from abn_core.support.tables import as_table_text


def recognises(file: AnnotationFile) -> bool:
    return isinstance(file.document, list)


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    segment = row.get("segment")
    if isinstance(segment, list) and len(segment) == 2:
        return {key: value for key, value in row.items() if key != "segment"} | {"start": segment[0], "end": segment[1]}
    return row


def read(file: AnnotationFile) -> Videos:
    if not all(isinstance(row, dict) for row in file.document):
        raise AnnotationError(f'{file.path}: expected [{{"video": ..., "start": ..., "end": ..., "label": ...}}].')
    rows = list(map(_cells, file.document))
    headings = list(dict.fromkeys(key for row in rows for key in row))
    table = as_table_text([headings, *([row.get(key) for key in headings] for row in rows)])
    return read_table(table, file.path, file.asked)
