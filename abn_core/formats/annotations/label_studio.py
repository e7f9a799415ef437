"""Label Studio's timelines: an exported list of tasks, or one webhook payload. Frames count from 1, and ends are in."""

import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from abn_core.errors import AnnotationError, name_some
from abn_core.formats.annotations.activitynet import MALFORMED
from abn_core.formats.annotations.records import Videos, VideoTruth
from abn_core.formats.annotations.source import AnnotationFile
from abn_core.formats.video_names import without_video_suffix
from abn_core.formats.words import tidy
from abn_core.support.console import log

NAME_KEY, RATE_KEY = "video_name", "fps"  # in the data of the tasks that `infer` writes
_RATE_KEYS = (RATE_KEY, "framerate", "frame_rate", "frameRate")
_DEFAULT_RATE = 24.0  # Label Studio's, whatever the video's, where the labelling config names none
_CONFIG_RATE = re.compile(r"<Video\b[^>]*\bframerate=[\"']([^\"']*)", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^/data/upload/\d+/([0-9a-f]{8}-)?")


def _tasks(document: Any) -> list[Any]:
    if isinstance(document, dict) and isinstance(document.get("task"), dict) and "annotation" in document:
        return [document["task"] | {"annotations": [document["annotation"]]}]
    return document if isinstance(document, list) else [document]


def recognises(file: AnnotationFile) -> bool:
    first = next(iter(_tasks(file.document)), None)
    is_task = isinstance(first, dict) and isinstance(first.get("data"), dict)
    return is_task and any(isinstance(first.get(key), list) for key in ("annotations", "predictions"))  # type: ignore[union-attr]


def _video_name(data: dict[str, Any]) -> str:
    if NAME_KEY in data:
        return str(data[NAME_KEY])
    names = {}
    for key, value in data.items():
        address = urlsplit(str(value))
        names[key] = _UPLOAD_PREFIX.sub("", parse_qs(address.query).get("d", [unquote(address.path)])[0])
    return names.get("video") or next(name for name in names.values() if without_video_suffix(name) != name)


def _rate(document: Any, data: dict[str, Any]) -> float | None:
    project = document.get("project") if isinstance(document, dict) else None
    if isinstance(project, dict) and (config := project.get("label_config")):
        stated = found[1] if (found := _CONFIG_RATE.search(config)) else str(_DEFAULT_RATE)
        rate = float(data[stated[1:]] if stated.startswith("$") else stated)
        return 1 / rate if 0 < rate < 1 else rate  # older configs give the seconds of one frame
    return next((float(data[key]) for key in _RATE_KEYS if data.get(key)), None)


def _chosen(task: dict[str, Any], kind: str, where: str) -> dict[str, Any] | None:
    done = [each for each in task.get(kind) or [] if isinstance(each, dict) and not each.get("was_cancelled")]
    if len(done) > 1:
        log.warning("%s has %d %s, so the ground truth or else the latest is read.", where, len(done), kind)
    return max(
        reversed(done), key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""), default=None
    )


def _truth(annotation: dict[str, Any], where: str) -> VideoTruth:
    truth, regions = VideoTruth(where, is_in_frames=True), annotation["result"]
    if any("start" in region.get("value", {}) for region in regions):
        raise AnnotationError(f"{where} has regions of another tag than TimelineLabels, which is the one that is read.")
    for region in (each for each in regions if "ranges" in each.get("value", {})):
        for span in region["value"]["ranges"] or []:
            for label in region["value"].get("timelinelabels") or [""]:
                row = f"{where}, region {region.get('id')}"
                truth.add(max(0, float(span["start"]) - 1), float(span["end"]), tidy(label), row)
    return truth


def read(file: AnnotationFile) -> Videos:
    tasks, videos, unreviewed = _tasks(file.document), Videos(), []
    is_reviewed = any(isinstance(task, dict) and task.get("annotations") for task in tasks)
    if not is_reviewed:
        log.warning("%s has no annotation, so its predictions are read as they stand.", file.path)
    for number, task in enumerate(tasks, start=1):
        where = f"{file.path}, task {number}"
        try:
            name = _video_name(task["data"])
            if not (annotation := _chosen(task, "annotations" if is_reviewed else "predictions", where)):
                unreviewed.append(name)
                continue
            if name in videos:
                raise AnnotationError(f"{name} is annotated in {videos[name].where} and in {where}. Keep one.")
            videos[name] = truth = _truth(annotation, where)
            if (rate := file.hints.frames_per_second or _rate(file.document, task["data"])) and rate > 0:
                truth.count_in_seconds(rate)
        except (*MALFORMED, StopIteration):
            raise AnnotationError(
                f"{where}: expected a video in `data`, and timeline ranges. Export as JSON."
            ) from None
    if unreviewed:
        log.warning("%d tasks are not annotated yet and are left out: %s.", len(unreviewed), name_some(unreviewed))
    return videos
