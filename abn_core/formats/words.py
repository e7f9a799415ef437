"""Lists of labels and object words, as users write them and as the text stage reads them."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, UsageError
from abn_core.limits import MAX_LABELS, MAX_SETTINGS_FILE_BYTES
from abn_core.stages import LABEL_TOKENS
from abn_core.support.text_files import read_text

_LIST_HEADERS = {"label", "labels", "action", "class", "classes", "name", "word"}


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def distinct_words(words: Iterable[str], origin: str | Path) -> list[str]:
    unique = list(dict.fromkeys(word for word in map(tidy, words) if word))
    if not unique:
        raise UsageError(f"{origin} names no label. Give at least one.")
    if len(unique) > MAX_LABELS:
        raise UsageError(f"{origin} has {len(unique)} labels, and the limit is {MAX_LABELS}. Shorten the list.")
    return unique


def read_words(path: Path) -> list[str]:
    """One entry a line, less `#` comments; in a `.csv`, one column under an optional header."""
    text = read_text(path, MAX_SETTINGS_FILE_BYTES)
    lines = text.splitlines()
    if path.suffix.lower() == ".csv":
        rows = [[cell for cell in row if cell.strip()] for row in csv.reader(io.StringIO(text, newline=None))]
        for number, row in enumerate(rows, start=1):
            if len(row) > 1:
                raise AbnError(f"{path}, row {number}: more than one column. Keep only the labels.")
        lines = [row[0] for row in rows if row]
        lines = lines[1:] if lines and tidy(lines[0]).lower() in _LIST_HEADERS else lines
    return distinct_words((line for line in lines if not line.lstrip().startswith("#")), path)


def label_prompt(label: str) -> str:
    return f"a video of {label}"


def tokenize(tokenizer_json: bytes, phrases: Sequence[str]) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    token_ids = np.zeros((len(phrases), LABEL_TOKENS), np.int32)
    for row, phrase in zip(token_ids, phrases, strict=True):
        ids = tokenizer.encode(phrase).ids
        if len(ids) > LABEL_TOKENS:
            raise UsageError(f"{phrase[:60]!r} is longer than {LABEL_TOKENS - 2} tokens. Shorten it.")
        row[: len(ids)] = ids
    return token_ids
