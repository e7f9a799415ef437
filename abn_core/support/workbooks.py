"""Reads one sheet of an Excel workbook as rows of text."""

import datetime
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from abn_core.errors import AbnError, UsageError, first_line, name_some
from abn_core.limits import MAX_TEXT_FILE_BYTES
from abn_core.support.text_files import check_size, unpacked_bytes

WORKBOOK_SUFFIX = ".xlsx"


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.4f}"
    return "" if value is None else " ".join(str(value).split())


def _rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # the stated ones are often the whole grid
    return [list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True)]


def sheet_rows(path: Path, sheet_name: str | None = None) -> list[list[str]]:
    """Of the named sheet, or of the only one that holds anything. Times become seconds."""
    import openpyxl

    check_size(path, MAX_TEXT_FILE_BYTES)
    try:
        if unpacked_bytes(path) > MAX_TEXT_FILE_BYTES:
            raise AbnError(f"{path} unpacks to over {MAX_TEXT_FILE_BYTES >> 20} MB. Split it, or save it as CSV.")
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, True, data_only=True)) as book,
        ):
            names = book.sheetnames
            sheets = {each.title: _rows(each) for each in book.worksheets if sheet_name in (None, each.title)}
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, ParseError) as error:
        raise AbnError(
            f"{path} is not an Excel workbook, or is damaged ({first_line(error)}). Save it again."
        ) from None
    filled = [rows for rows in sheets.values() if any(map(any, rows))]
    if len(filled) > 1 or not sheets:
        raise UsageError(f'{path} has the sheets {name_some(names)}. Name one with --columns "sheet=NAME".')
    return filled[0] if filled else []
