"""An evaluation as one self-contained HTML page."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import AbnError
from abn_core.evaluation.event_scores import EventScores
from abn_core.evaluation.mistakes import Mistake, find_mistakes
from abn_core.evaluation.printing import EVENTS_NOTE, class_name, event_rows
from abn_core.evaluation.scoring import Evaluation
from abn_core.support.atomic import write_text

REPORT_KIND = re.compile(rb'(?s)<!doctype html>.*"generator" content="abn-serve report"')
_SHOWN_MISTAKES, _SHOWN_CLASSES, _CURVE_POINTS = 12, 40, 200
_CONTEXT_LENGTHS = 3  # of a mistake, shown on each side of it


def _curve(scores: EventScores, label: str) -> dict[str, Any]:
    """In a 100 x 100 box, with a mark where its events stand."""
    own = scores.classes[label]
    is_right = scores.ranked.is_right[scores.ranked.labels == label]
    hits = is_right.cumsum()
    points = np.stack([100 * hits / own.segments, 100 - 100 * hits / np.arange(1, len(hits) + 1)], axis=1)[is_right]
    recall, precision = (own.figures[name].value for name in ("recall", "precision"))
    return {
        "name": class_name(label),
        "points": " ".join(f"{x:.1f},{y:.1f}" for x, y in points[:: len(points) // _CURVE_POINTS + 1]),
        "mark": None if precision is None else (recall, 100 - precision),
    }


def _lane(segments: np.ndarray, labels: Iterable[str], shown: tuple[float, float]) -> list[dict[str, Any]]:
    shares = (100 * (segments - shown[0]) / (shown[1] - shown[0])).clip(0, 100)
    rows = zip(shares.tolist(), segments.tolist(), labels, strict=True)
    return [
        {"left": left, "width": right - left, "seconds": seconds, "name": class_name(label)}
        for (left, right), seconds, label in rows
        if right > left
    ]


def _timeline(mistake: Mistake, result: Evaluation) -> dict[str, Any]:
    start, end = mistake.segment
    margin = _CONTEXT_LENGTHS * max(end - start, 1)
    shown, truth = (max(0, start - margin), end + margin), result.truths[mistake.video]
    events = result.predictions[mistake.video].events() if mistake.video in result.predictions else None
    return {
        "mistake": mistake,
        "name": class_name(mistake.label),
        "shown": shown,
        "spot": _lane(np.array([mistake.segment]), [""], shown),
        "lanes": {
            "annotated": _lane(truth.segments, truth.labels, shown),
            "events": _lane(events.segments, events.labels, shown) if events else [],
        },
    }


def write_report(result: Evaluation, path: Path) -> None:
    from jinja2 import Environment, PackageLoader

    if (scores := result.events) is None:
        raise AbnError("These predictions do not say which rows are events. Make them again with `predict` or `infer`.")
    mistakes = find_mistakes(result.truths, result.predictions, scores.events)
    commonest = sorted(sorted(scores.classes, key=lambda label: -scores.classes[label].segments)[:_SHOWN_CLASSES])
    environment = Environment(loader=PackageLoader("abn_core.evaluation", "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html").render(
        result=result,
        note=EVENTS_NOTE,
        rows=event_rows(scores),
        curves=[_curve(scores, label) for label in commonest if scores.classes[label].segments],
        classes={label: class_name(label) for label in commonest},
        left_out=len(scores.classes) - len(commonest),
        mistakes=mistakes,
        misses=[_timeline(each, result) for each in mistakes.misses[:_SHOWN_MISTAKES]],
        false_alarms=[_timeline(each, result) for each in mistakes.false_alarms[:_SHOWN_MISTAKES]],
    )
    write_text(path, page)
