"""Reads annotations in the forms that people have them. A form is one file here, and one line in `FORMS`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abn_core.errors import AnnotationError, UsageError, errors_as, name_some
from abn_core.formats.annotations import (
    activitynet,
    boris,
    charades,
    elan,
    epic_kitchens,
    frame_labels,
    json_rows,
    label_studio,
    spreadsheet,
    thumos,
    via,
)
from abn_core.formats.annotations.records import Annotations, Videos
from abn_core.formats.annotations.source import AnnotationFile, Hints
from abn_core.support.console import log
from abn_core.support.folders import visible_files

_JSON, _TEXT, _TABLES = (".json",), (".txt",), (".csv", ".tsv", ".xlsx", ".txt")
_OTHER_WORKBOOKS = (".xls", ".ods", ".numbers")
_SKIPPED_SHARE = 0.01  # of the rows may be reversed, as in public data. More mean that the columns are.


class Form(NamedTuple):
    suffixes: tuple[str, ...]
    recognises: Callable[[AnnotationFile], bool]
    read: Callable[[AnnotationFile], Videos]
    takes_columns: bool = False


# The first that recognises a file reads it. What none does is a spreadsheet.
FORMS = (
    Form((".eaf",), lambda _: True, elan.read, takes_columns=True),
    Form(_JSON, label_studio.recognises, label_studio.read),
    Form(_JSON, via.recognises, via.read),
    Form(_JSON, json_rows.recognises, json_rows.read, takes_columns=True),
    Form(_JSON, charades.recognises_triples, charades.read_triples),
    Form(_JSON, lambda _: True, activitynet.read),
    Form(_TEXT, thumos.recognises, thumos.read),
    Form(_TEXT, frame_labels.recognises, frame_labels.read),
    Form(_TABLES, boris.recognises, boris.read),
    Form(_TABLES, epic_kitchens.recognises, epic_kitchens.read),
    Form(_TABLES, charades.recognises, charades.read),
)
_SPREADSHEET = Form(_TABLES, lambda _: True, spreadsheet.read, takes_columns=True)


def _form_of(file: AnnotationFile) -> Form:
    if file.suffix in _OTHER_WORKBOOKS:
        raise AnnotationError(f"{file.path} is not an .xlsx workbook. Save it as one, or as 'CSV UTF-8'.")
    names_columns = bool(file.asked.keys() - {"sheet"})
    if names_columns and file.suffix in _TABLES:
        return _SPREADSHEET
    form = next((each for each in FORMS if file.suffix in each.suffixes and each.recognises(file)), _SPREADSHEET)
    if names_columns and not form.takes_columns:
        raise UsageError(f"--columns describes a spreadsheet, and {file.path} is not one. Leave it out.")
    return form


def _read_folder(folder: Path, hints: Hints) -> Videos:
    videos: Videos = {}
    suffixes = {suffix for form in FORMS for suffix in form.suffixes}
    for path in (each for each in visible_files(folder) if each.suffix.lower() in suffixes):
        if (form := _form_of(file := AnnotationFile(path, hints))) is _SPREADSHEET and file.suffix in _TEXT:
            log.warning("%s is neither <Class>_<subset>.txt nor one label a frame, so it is left out.", path)
            continue
        for name, truth in form.read(file).items():
            if name not in videos:
                videos[name] = truth
            elif form.read is thumos.read:  # which keeps one file a class
                videos[name].extend(truth)
            else:
                raise AnnotationError(f"{name} is annotated in {videos[name].where} and in {truth.where}. Keep one.")
    return videos


def _count_in_seconds(videos: Videos, hints: Hints) -> None:
    waiting = {name: truth for name, truth in videos.items() if truth.is_in_frames}
    facts = hints.facts(waiting) if waiting and not hints.frames_per_second else {}
    if waiting and not (facts or hints.frames_per_second):
        where = next(iter(waiting.values())).where
        raise UsageError(f"{where} counts frames, and nothing says how many make a second. Give --frame-rate.")
    unknown = []
    for name, truth in waiting.items():
        rate = hints.frames_per_second
        if known := facts.get(name):  # a label for every frame spans the video, at whatever rate it was sampled
            rate = truth.frame_count / known.seconds if truth.frame_count else known.frames_per_second
            if rate is None:
                raise UsageError(
                    f"{truth.where} counts frames, and the rate of {name} is not stored. Give --frame-rate."
                )
        if rate:
            truth.count_in_seconds(rate)
        else:
            unknown.append(name)
            del videos[name]
    if facts:
        log.info("Frames are counted at each video's own rate; --frame-rate gives another.")
    if unknown:
        log.warning("%d videos have no known frame rate and are left out: %s.", len(unknown), name_some(unknown))


def _skip_reversed_rows(videos: Videos) -> None:
    reversed_rows = [row for truth in videos.values() for row in truth.reversed_rows]
    if len(reversed_rows) > _SKIPPED_SHARE * sum(len(truth.labels) for truth in videos.values()):
        raise AnnotationError(f"{name_some(reversed_rows, 2)}. Swap the times.")
    if reversed_rows:
        log.warning("%d reversed segments are left out. %s.", len(reversed_rows), name_some(reversed_rows, 50))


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


def _read(path: Path, hints: Hints) -> Annotations:
    if path.is_dir():
        return Annotations(path, _read_folder(path, hints))
    form = _form_of(file := AnnotationFile(path, hints))
    return Annotations(path, form.read(file), activitynet.taxonomy(file) if form.read is activitynet.read else [])


def read_annotations(path: Path, hints: Hints | None = None) -> Annotations:
    """`path` is a file in any of the forms, or a folder of them."""
    hints = hints or Hints()
    with errors_as(AnnotationError):
        annotations = _read(path, hints)
    _skip_reversed_rows(annotations.videos)
    _count_in_seconds(annotations.videos, hints)
    _unify_letter_case(annotations)
    truths = annotations.videos.values()
    if not truths:
        raise AnnotationError(f"{path} lists no video. Check the path.")
    if any(truth.subset for truth in truths) and (unplaced := [truth.where for truth in truths if not truth.subset]):
        raise AnnotationError(
            f"{name_some(unplaced, 3)}: no subset, though other videos have one. Give every video one."
        )
    return annotations


def report_out_of_range(rows: list[str], total: int, consequence: str) -> None:
    """A few are usual in public data. Many mean that the times are in another unit."""
    if len(rows) > max(2, total // 2):
        raise AnnotationError(
            f"{len(rows)} of {total} segments lie outside their video ({name_some(rows, 2)}). Times must be seconds: "
            "not frames, and not minutes that a spreadsheet turned into hours."
        )
    if rows:
        log.warning(
            "%d of %d segments reach outside their video and %s: %s.", len(rows), total, consequence, name_some(rows, 3)
        )
