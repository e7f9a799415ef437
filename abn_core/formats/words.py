"""Lists of labels and object words, as users write them and as the text stage reads them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, UsageError, name_some
from abn_core.limits import MAX_LABELS, MAX_SETTINGS_FILE_BYTES
from abn_core.stages import LABEL_TOKENS
from abn_core.support.console import log
from abn_core.support.tables import as_table_text, likely_delimiter, read_rows
from abn_core.support.text_files import read_json, read_text
from abn_core.support.workbooks import WORKBOOK_SUFFIX, sheet_rows

_LABEL_NOUNS = ("label", "action", "class", "type", "category", "activity")
LABEL_HEADINGS = (*_LABEL_NOUNS, *(f"{each}name" for each in _LABEL_NOUNS))
_LIST_HEADINGS = (*LABEL_HEADINGS, "labels", "actions", "classes", "categories", "activities", "name", "word", "words")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".xlsx")
_LOOKS_LIKE_A_PATH = re.compile(r"[^,]*[/\\][^,]*|[^,]+\.[A-Za-z]\w{0,5}")


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single plain spaces."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(text.split())


def distinct_words(words: Iterable[str], origin: str | Path) -> list[str]:
    unique = list(dict.fromkeys(word for word in map(tidy, words) if word))
    if not unique:
        raise UsageError(f"{origin} names no label. Give at least one.")
    if len(unique) > MAX_LABELS:
        raise UsageError(f"{origin} has {len(unique)} labels, and the limit is {MAX_LABELS}. Shorten the list.")
    return unique


def _words_in_table(text: str, path: Path) -> list[str]:
    delimiter = likely_delimiter(text, path)
    rows = [row for row in read_rows(text, delimiter, path) if not row.cells[0].startswith("#")]
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in rows[0].cells] if rows else []
    column = next((headings.index(each) for each in _LIST_HEADINGS if each in headings), None)
    width = len(headings) if column is not None else 1
    if wide := next((row for row in rows if any(map(tidy, row.cells[width:]))), None):
        raise AbnError(f"{path}, row {wide.line}: more than one column. Keep only the labels, or head them 'label'.")
    if column is None:
        return [row.cells[0] for row in rows]
    return [row.cells[column] for row in rows[1:] if column < len(row.cells)]


def _words_in_lines(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if len(lines) == 1:  # as on the command line
        return re.split("[,;\t]", lines[0])
    return _words_in_table(text, path) if any("\t" in line for line in lines) else lines


def read_words(path: Path) -> list[str]:
    """One entry a line, less `#` comments; a table's one column, or the one headed as labels; or a JSON list."""
    if path.suffix.lower() == WORKBOOK_SUFFIX:
        return distinct_words(_words_in_table(as_table_text(sheet_rows(path)), path), path)
    text = read_text(path, MAX_SETTINGS_FILE_BYTES)
    if path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*"', text):
        words = read_json(path)
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise AbnError(f'{path} is not a list of labels. Expected ["fall", "sit down"].')
    elif path.suffix.lower() in (".csv", ".tsv"):
        words = _words_in_table(text, path)
    else:
        words = _words_in_lines(text, path)
    return distinct_words(words, path)


def given_labels(labels: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """From a list, a comma-separated string or a file. What looks like a path must be one."""
    if not isinstance(labels, str | os.PathLike):
        return distinct_words(labels, "--labels")
    text = os.fspath(labels)
    is_path = text.lower().endswith(_LIST_SUFFIXES) or _LOOKS_LIKE_A_PATH.fullmatch(text) or text is not labels
    if is_path or os.path.isfile(text):  # noqa: PTH113, as Path fails on a list that is too long for a name
        if not os.path.exists(text):  # noqa: PTH110
            raise UsageError(f"The labels file {text} does not exist. If that is a label, put a comma after it.")
        words = read_words(Path(text))
        log.info("Labels from %s: %s.", text, name_some(words))
    else:
        words = distinct_words(text.split(","), "--labels")
    return words


def tokenize(tokenizer_json: bytes, phrases: Sequence[str], in_sentence: bool = False) -> np.ndarray:
    """A phrase that would pass the limit in a sentence is left as it is."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    token_ids = np.zeros((len(phrases), LABEL_TOKENS), np.int32)
    for row, phrase in zip(token_ids, phrases, strict=True):
        ids = tokenizer.encode(f"a video of {phrase}" if in_sentence else phrase).ids
        if len(ids) > LABEL_TOKENS:
            ids = tokenizer.encode(phrase).ids
        if len(ids) > LABEL_TOKENS:
            raise UsageError(f"{phrase[:60]!r} is longer than {LABEL_TOKENS - 2} tokens. Shorten it.")
        row[: len(ids)] = ids
    return token_ids
