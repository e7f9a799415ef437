"""How often events are right and how well they are placed, for each class and overall, with intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from abn_core.evaluation.matching import Matches, match
from abn_core.evaluation.metrics import ByVideo, Truths, area_under_precision, class_counts

FIGURES = ("AP", "precision", "recall", "F1", "false_alarms_per_hour", "start_error_seconds", "end_error_seconds")
_DRAWS, _INTERVAL = 300, (2.5, 97.5)


@dataclass(frozen=True)
class Estimate:
    """None where there is nothing to divide by. The interval holds 95% of the draws of videos, with replacement."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class ClassScores:
    segments: int
    events: int
    figures: dict[str, Estimate]  # AP, precision, recall and F1 are in percent


@dataclass(frozen=True)
class EventScores:
    overall: ClassScores
    classes: dict[str, ClassScores]
    ranked: Matches  # every prediction
    events: Matches


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)


def _estimate(draws: np.ndarray, has_interval: bool) -> Estimate:
    """The first draw takes every video once."""
    value, others = draws[0], draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(value):
        return Estimate(None, None, None)
    low, high = np.percentile(others, _INTERVAL).tolist() if has_interval and len(others) else (None, None)
    return Estimate(float(value), low, high)


def _event_figures(
    events: Matches, segments: np.ndarray, hours: np.ndarray, draws: np.ndarray
) -> dict[str, np.ndarray]:
    """`segments` and `hours` are for each video, and `draws` says how often each draw takes each video."""

    def total(values: np.ndarray) -> np.ndarray:
        return draws @ np.bincount(events.videos, values, minlength=len(segments))

    hits, false_alarms, wanted = total(events.is_right), total(~events.is_right), draws @ segments
    start_errors, end_errors = np.nan_to_num(np.abs(events.segments - events.found)).T
    return {
        "precision": 100 * _ratio(hits, hits + false_alarms),
        "recall": 100 * _ratio(hits, wanted),
        "F1": 100 * _ratio(2 * hits, hits + false_alarms + wanted),
        "false_alarms_per_hour": _ratio(false_alarms, draws @ hours),
        "start_error_seconds": _ratio(total(start_errors), hits),
        "end_error_seconds": _ratio(total(end_errors), hits),
    }


def _average_precision(ranked: Matches, segments: np.ndarray, draws: np.ndarray) -> np.ndarray:
    is_right = ranked.is_right
    areas = [area_under_precision(draw[ranked.videos] * is_right, draw[ranked.videos]) for draw in draws]
    return 100 * _ratio(np.array(areas), draws @ segments)


def score_events(truths: Truths, predictions: ByVideo, video_seconds: Mapping[str, float]) -> EventScores:
    """At a tIoU of 0.5. Unless every video's length is known, there are no false alarms an hour."""
    ranked, events = (
        match(truths, predictions),
        match(truths, {name: each.events() for name, each in predictions.items()}),
    )
    count = len(truths)
    draws = np.vstack([np.ones(count), np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS)])
    hours = np.array([video_seconds.get(name, np.nan) for name in truths]) / 3600

    def scores(chosen: Matches, segments: np.ndarray, average_precision: np.ndarray) -> ClassScores:
        figures = {"AP": average_precision} | _event_figures(chosen, segments, hours, draws)
        estimates = {name: _estimate(each, has_interval=count > 1) for name, each in figures.items()}
        return ClassScores(int(segments.sum()), len(chosen.scores), estimates)

    annotated = class_counts(truths)
    classes, all_segments, precisions = {}, np.zeros(count), []
    for label in sorted({*annotated, *events.labels}):
        segments = np.array([truth.labels.count(label) for truth in truths.values()])
        precisions.append(_average_precision(ranked.take(ranked.labels == label), segments, draws))
        classes[label] = scores(events.take(events.labels == label), segments, precisions[-1])
        all_segments += segments
    mean_precision = _ratio(np.nansum(precisions, axis=0), np.isfinite(precisions).sum(axis=0))
    return EventScores(scores(events, all_segments, mean_precision), classes, ranked, events)
