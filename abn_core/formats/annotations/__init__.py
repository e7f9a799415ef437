"""Reads annotations and predictions in the forms that people have them."""

from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import AbnError, name_some
from abn_core.formats.annotations.records import Annotations, Predicted, VideoTruth, subset_name
from abn_core.formats.annotations.spreadsheet import read_spreadsheet
from abn_core.formats.words import tidy
from abn_core.support.console import log
from abn_core.support.folders import visible_files
from abn_core.support.text_files import read_json, read_text

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def _segment(entry: Any) -> tuple[float, float]:
    start, end = entry["segment"]
    if not isinstance(entry["segment"], list) or isinstance(start, bool) or isinstance(end, bool):
        raise TypeError
    return float(start), float(end)


def _label(entry: Any) -> str:
    return "" if entry.get("label") is None else tidy(str(entry["label"]))


def _read_activitynet(path: Path) -> Annotations:
    """ActivityNet's JSON, and the BMN and ActionFormer dialects of it."""
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(database := document.get("database", document), dict):
        raise AbnError(f'{path} is not an annotation file. Expected {{"database": {{"video": {{...}}}}}}.')
    if "results" in database:
        raise AbnError(f"{path} holds predictions, not annotations. Check the order of the files.")
    videos = {}
    for name, video in database.items():
        where = row = f"{path}, video {name}"
        try:
            subset = subset_name(video["subset"], where) if video.get("subset") else None
            duration = video.get("duration", video.get("duration_second"))
            videos[name] = truth = VideoTruth(where, subset, None if duration is None else float(duration))
            if truth.duration_seconds is not None and not 0 < truth.duration_seconds < np.inf:
                raise AbnError(f"{where}: a duration of {duration} s. Correct it or leave it out.")
            for number, entry in enumerate(video["annotations"], start=1):
                row = f"{where}, segment {number}"
                truth.add(*_segment(entry), _label(entry), row)
        except _MALFORMED:
            raise AbnError(f'{row}: expected "annotations": [{{"segment": [start, end]}}], in seconds.') from None
    return Annotations(path, videos, document.get("taxonomy") or [])


def _read_thumos(folder: Path) -> dict[str, VideoTruth]:
    """One `<Class>_<subset>.txt` a class, each line `video start end`."""
    videos: dict[str, VideoTruth] = {}
    for path in visible_files(folder, (".txt",)):
        label, _, suffix = path.stem.rpartition("_")
        if not label:
            log.warning("%s is not named <Class>_<subset>.txt, so it is left out.", path)
            continue
        subset = subset_name(suffix, str(path))
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            where = f"{path}, row {number}"
            if not line.strip():
                continue
            try:
                name, start, end = line.strip().rsplit(maxsplit=2)
                videos.setdefault(name, VideoTruth(where, subset)).add(float(start), float(end), tidy(label), where)
            except ValueError:
                raise AbnError(f"{where}: expected `video start end`, in seconds, but found {line[:60]!r}.") from None
    return videos


def read_annotations(path: Path) -> Annotations:
    if path.is_dir():
        annotations = Annotations(path, _read_thumos(path))
    elif path.suffix.lower() == ".json":
        annotations = _read_activitynet(path)
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise AbnError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    else:
        annotations = Annotations(path, read_spreadsheet(path))
    truths = annotations.videos.values()
    if not truths:
        raise AbnError(f"{path} lists no video. Check the path.")
    if any(truth.subset for truth in truths) and (unplaced := [truth.where for truth in truths if not truth.subset]):
        raise AbnError(f"{name_some(unplaced, 3)}: no subset, though other videos have one. Give every video one.")
    return annotations


def report_out_of_range(rows: list[str], total: int, consequence: str) -> None:
    """A few are usual in public data. Many mean that the times are in another unit."""
    if len(rows) > max(2, total // 2):
        raise AbnError(
            f"{len(rows)} of {total} segments lie outside their video ({name_some(rows, 2)}). Times must be seconds: "
            "not frames, and not minutes that a spreadsheet turned into hours."
        )
    if rows:
        log.warning(
            "%d of %d segments reach outside their video and %s: %s.", len(rows), total, consequence, name_some(rows, 3)
        )


def read_predictions(path: Path) -> dict[str, Predicted]:
    document = read_json(path)
    results = document.get("results") if isinstance(document, dict) else None
    if not isinstance(results, dict):
        raise AbnError(f'{path} is not a predictions file. Expected {{"results": {{"video": [...]}}}}.')
    predictions = {}
    for name, entries in results.items():
        number = 0
        try:
            values, labels = [], []
            for number, entry in enumerate(entries, start=1):  # noqa: B007
                values.append((*_segment(entry), float(entry["score"])))
                labels.append(_label(entry))
        except _MALFORMED:
            raise AbnError(
                f'{path}, video {name}, entry {number}: expected "segment": [start, end] and "score".'
            ) from None
        table = np.array(values).reshape(-1, 3)
        if len(wrong := np.flatnonzero(~np.isfinite(table).all(axis=1) | (table[:, 1] < table[:, 0]))):
            raise AbnError(f"{path}, video {name}, entry {wrong[0] + 1}: reversed or not finite. Correct or remove it.")
        predictions[name] = Predicted(table[:, :2], table[:, 2], labels)
    return predictions
