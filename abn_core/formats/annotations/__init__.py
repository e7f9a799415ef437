"""Reads annotations in the forms that people have them."""

from collections import Counter
from pathlib import Path

from abn_core.errors import AbnError, UsageError, name_some
from abn_core.formats.annotations.activitynet import read_activitynet
from abn_core.formats.annotations.records import Annotations
from abn_core.formats.annotations.spreadsheet import read_spreadsheet
from abn_core.formats.annotations.thumos import read_thumos
from abn_core.support.console import log


def _unify_letter_case(annotations: Annotations) -> None:
    """Labels that differ only in case are one class, under its most frequent spelling."""
    counts = Counter(label for truth in annotations.videos.values() for label in truth.labels)
    usual: dict[str, str] = {}
    for label, _ in counts.most_common():
        usual.setdefault(label.casefold(), label)
    if renamed := [f"{label!r} as {usual[label.casefold()]!r}" for label in counts if usual[label.casefold()] != label]:
        log.warning(
            "%s: labels that differ only in case are one class. Reading %s.", annotations.path, name_some(renamed)
        )
        for truth in annotations.videos.values():
            truth.labels[:] = [usual[label.casefold()] for label in truth.labels]


def read_annotations(path: Path, columns: str | None = None) -> Annotations:
    """`columns` says what a spreadsheet's headings mean, as in `label=verb,subset=partition`."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise AbnError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    if not path.is_dir() and path.suffix.lower() != ".json":
        annotations = Annotations(path, read_spreadsheet(path, columns))
    elif columns:
        raise UsageError(f"--columns describes a spreadsheet, and {path} is not one. Leave it out.")
    else:
        annotations = Annotations(path, read_thumos(path)) if path.is_dir() else read_activitynet(path)
    _unify_letter_case(annotations)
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
