"""What the events got wrong: classes that were taken for each other, misses and false alarms."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from abn_core.evaluation.matching import EVENT_IOU, Matches
from abn_core.evaluation.metrics import ByVideo, Truths, class_counts
from abn_core.proposals.segments import best_iou, iou_blocks


@dataclass(frozen=True)
class Mistake:
    video: str
    label: str
    segment: tuple[float, float]
    score: float  # of a false alarm; for a miss, of the best proposal that would have found it


@dataclass(frozen=True)
class Mistakes:
    confusion: Counter[tuple[str | None, str | None]]  # annotated, then predicted; None is nothing
    misses: list[Mistake]  # worst first, as are the false alarms
    false_alarms: list[Mistake]


def find_mistakes(truths: Truths, predictions: ByVideo, events: Matches) -> Mistakes:
    confusion, misses, false_alarms = Counter[tuple[str | None, str | None]](), [], []
    classes = class_counts(truths)
    for index, (name, truth) in enumerate(truths.items()):
        own = events.take(events.videos == index)
        right, wrong = own.take(own.is_right), own.take(~own.is_right)
        confusion.update(zip(right.labels, right.labels, strict=True))
        annotated = Counter(zip(truth.labels, map(tuple, truth.segments.tolist()), strict=True))
        unfound = annotated - Counter(zip(right.labels, map(tuple, right.found.tolist()), strict=True))
        missed = [(label, span) for label, span in unfound.elements() if label in classes]
        is_unexplained = np.ones(len(wrong.scores), bool)
        rows = (
            row
            for block in iou_blocks(np.reshape([span for _, span in missed], (-1, 2)), wrong.segments)
            for row in block
        )
        for (label, span), overlaps in zip(missed, rows, strict=True):
            rivals = np.flatnonzero((overlaps >= EVENT_IOU) & is_unexplained)[:1]
            is_unexplained[rivals] = False
            confusion[label, wrong.labels[rivals[0]] if len(rivals) else None] += 1
            misses.append(Mistake(name, label, span, _best_offer(predictions, name, label, span)))
        confusion.update((None, label) for label in wrong.labels[is_unexplained])
        spans = map(tuple, wrong.segments.tolist())
        false_alarms += [Mistake(name, *row) for row in zip(wrong.labels, spans, wrong.scores.tolist(), strict=True)]
    misses.sort(key=lambda each: each.score)
    false_alarms.sort(key=lambda each: -each.score)
    return Mistakes(confusion, misses, false_alarms)


def _best_offer(predictions: ByVideo, video: str, label: str, span: tuple[float, float]) -> float:
    if video not in predictions:
        return 0.0
    offered = predictions[video]
    near = np.flatnonzero(best_iou(offered.segments, np.array([span])) >= EVENT_IOU)
    return max((float(offered.scores[index]) for index in near if offered.labels[index] == label), default=0.0)
