"""Which proposals are events: those that the model stands behind, each listed once. Every interface asks here."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from abn_core.calibration import Calibration, ClassCalibration
from abn_core.config import NetworkConfig
from abn_core.errors import UsageError
from abn_core.support.console import log

Span = tuple[float, float]
Row = tuple[float, float, float, str | None]  # start and end in seconds, score, label

_SAME_ACTION_SHARE = 0.5  # of the shorter segment


@dataclass(frozen=True)
class EventRule:
    threshold: float
    class_thresholds: dict[str, float] = field(default_factory=dict)
    classes_may_overlap: bool = False

    @property
    def lowest_threshold(self) -> float:
        return min([self.threshold, *self.class_thresholds.values()])


@dataclass(frozen=True)
class Strictness:
    """What a user may ask for in place of the thresholds at best F1."""

    min_score: float | None = None
    recall: float | None = None
    false_alarms_per_hour: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise UsageError("Give only one of a minimum score, a recall and a rate of false alarms.")
        if self.recall is not None and not 0 < self.recall <= 1:
            raise UsageError(f"A recall is above 0 and at most 1, not {self.recall}.")
        if self.false_alarms_per_hour is not None and not self.false_alarms_per_hour >= 0:
            raise UsageError(f"False alarms an hour cannot be {self.false_alarms_per_hour}.")


def _threshold_for_recall(measured: ClassCalibration, recall: float) -> float:
    reaching = [point.threshold for point in measured.points if point.recall >= recall]
    return max(reaching, default=min((point.threshold for point in measured.points), default=measured.threshold))


def _threshold_for_false_alarms(calibration: Calibration, per_hour: float) -> float:
    """One for all classes, as their scores are chances and the rate is their sum."""
    allowed = [point.threshold for point in calibration.overall.points if point.false_alarms_per_hour <= per_hour]
    return min(allowed, default=1.0)


def warn_if_unproven(calibration: Calibration | None, wanted: Strictness) -> None:
    """Says where the held-out videos cannot back what was asked for."""
    if calibration and wanted.recall:
        for name, measured in calibration.classes.items():
            if (best := max((point.recall for point in measured.points), default=0)) < wanted.recall:
                log.warning("On held-out videos, %r reached a recall of only %.2f.", name, best)
    if (
        calibration
        and wanted.false_alarms_per_hour is not None
        and wanted.false_alarms_per_hour * calibration.hours < 1
    ):
        log.warning(
            "The held-out videos last %.0f minutes, too little to vouch for fewer than %.2g false alarms an hour.",
            *(60 * calibration.hours, 1 / calibration.hours),
        )


def event_rule(network: NetworkConfig, wanted: Strictness, has_own_labels: bool = True) -> EventRule:
    """Without `has_own_labels`, segments are named from a user's words, to which no class's threshold applies."""
    calibration, may_overlap = network.calibration, network.head.scores_each_class and has_own_labels
    if wanted.min_score is not None:
        return EventRule(wanted.min_score, {}, may_overlap)
    if calibration is None:
        if wanted != Strictness():
            raise UsageError(
                "This model is not calibrated, so it knows no recall or false alarms. Give a minimum score."
            )
        return EventRule(network.decoding.confident_score, {}, may_overlap)
    if wanted.false_alarms_per_hour is not None:
        return EventRule(_threshold_for_false_alarms(calibration, wanted.false_alarms_per_hour), {}, may_overlap)

    def threshold(measured: ClassCalibration) -> float:
        return _threshold_for_recall(measured, wanted.recall) if wanted.recall else measured.threshold

    by_class = {name: threshold(measured) for name, measured in calibration.classes.items()} if has_own_labels else {}
    return EventRule(threshold(calibration.overall), by_class, may_overlap)


def is_same_action(first: Span, second: Span) -> bool:
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return overlap > _SAME_ACTION_SHARE * min(first[1] - first[0], second[1] - second[0])


def mark_events(rows: Iterable[Row], rule: EventRule) -> list[bool]:
    """`rows` come best first. An event reaches its threshold, and mostly does not overlap a better event."""
    # No kept span lies inside another, so each list is in order of its ends as well as of its starts.
    kept_by_label: dict[str | None, list[Span]] = defaultdict(list)
    marks = []
    for start, end, score, label in rows:
        is_event = score >= rule.class_thresholds.get(label or "", rule.threshold)
        if is_event:
            kept = kept_by_label[label if rule.classes_may_overlap else None]
            first = bisect.bisect_right(kept, start, key=lambda span: span[1])
            last = bisect.bisect_left(kept, end, key=lambda span: span[0])
            is_event = not any(is_same_action((start, end), other) for other in kept[first:last])
            if is_event:
                bisect.insort(kept, (start, end))
        marks.append(bool(is_event))
    return marks


def listed_rows(marks: Sequence[bool] | np.ndarray, count: int) -> np.ndarray:
    """Of rows that come best first: every event, and the best others until there are `count`."""
    is_event = np.asarray(marks, bool)
    return is_event | ((~is_event).cumsum() <= count - is_event.sum())
