"""Average recall and mean average precision, as the official ActivityNet evaluator computes them. All in percent."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.results import Predicted
from abn_core.proposals.segments import best_iou, iou_blocks

Truths = Mapping[str, VideoTruth]
ByVideo = Mapping[str, Predicted]

_SHARES = 100


@dataclass(frozen=True)
class Protocol:
    recall_thresholds: np.ndarray
    reported_counts: tuple[int, ...]  # the last is the largest average number of proposals
    precision_thresholds: np.ndarray
    reported_thresholds: tuple[float, ...]


PROTOCOLS = {
    "activitynet": Protocol(np.linspace(0.5, 0.95, 10), (1, 5, 10, 100), np.linspace(0.5, 0.95, 10), (0.5, 0.75, 0.95)),
    "thumos": Protocol(
        np.linspace(0.5, 1.0, 11), (50, 100, 200, 500, 1000), np.linspace(0.3, 0.7, 5), (0.3, 0.4, 0.5, 0.6, 0.7)
    ),
}


@dataclass(frozen=True)
class RecallCurve:
    counts: np.ndarray  # average number of proposals a video
    thresholds: np.ndarray
    recall: np.ndarray  # [threshold, count]

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.recall.mean(axis=0), self.counts) / self.counts[-1])


def _first_hits(truth: VideoTruth, predicted: Predicted | None, thresholds: np.ndarray) -> np.ndarray:
    """[threshold, truth segment]: the rank of the best proposal that finds it, or infinity."""
    if predicted is None or not len(predicted.scores):
        return np.full((len(thresholds), len(truth.segments)), np.inf)
    ranked = predicted.segments[np.argsort(-predicted.scores, kind="stable")]
    ranks = []
    for iou in iou_blocks(truth.segments, ranked):
        near = np.flatnonzero(iou.max(axis=0, initial=0) >= thresholds.min())
        reached = iou[:, near] >= thresholds[:, None, None]
        ranks.append(np.where(reached, near, np.inf).min(axis=2, initial=np.inf))
    return np.concatenate(ranks, axis=1)


def recall_of_best(truths: Truths, predictions: ByVideo, count: int, thresholds: np.ndarray) -> float:
    """Average recall when every video keeps its own best `count` proposals."""
    hits = [_first_hits(truth, predictions.get(name), thresholds) for name, truth in truths.items()]
    return 100 * float((np.concatenate(hits, axis=1) < count).mean())


def recall_curve(truths: Truths, predictions: ByVideo, protocol: Protocol) -> RecallCurve:
    """Each video keeps the same share of its proposals, so that the count is an average."""
    truths = {name: truth for name, truth in truths.items() if len(truth.segments)}
    most, thresholds = protocol.reported_counts[-1], protocol.recall_thresholds
    ratio = most * len(truths) / max(1, sum(len(each.scores) for each in predictions.values()))
    given = {name: len(predictions[name].scores) if name in predictions else 0 for name in truths}
    kept = {name: min(int(count * ratio), count) for name, count in given.items()}
    shares = np.arange(1, _SHARES + 1) / _SHARES * (most * len(truths) / max(1, sum(kept.values())))
    found = np.zeros((len(thresholds), _SHARES))
    for name, truth in truths.items():
        allowed = np.minimum((kept[name] * shares).astype(int), kept[name])
        found += (_first_hits(truth, predictions.get(name), thresholds)[..., None] < allowed).sum(axis=1)
    recall = 100 * found / sum(len(truth.segments) for truth in truths.values())
    return RecallCurve(np.arange(1, _SHARES + 1) * most / _SHARES, thresholds, recall)


def recall_scores(curve: RecallCurve, protocol: Protocol) -> dict[str, float]:
    average = curve.recall.mean(axis=0)
    scores = {f"AR@{count}": float(np.interp(count, curve.counts, average)) for count in protocol.reported_counts}
    return scores | {"AUC": curve.area}


def match_class(
    truth: VideoTruth, segments: np.ndarray, label: str, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For one video's detections of one class, best first, two [detection, threshold] arrays.

    The first holds the index of the segment that each finds, or -1. The second marks misses that do not count.
    """
    labels = np.array(truth.labels, object)
    indices = np.flatnonzero(labels == label)
    places = np.full((len(segments), len(thresholds)), -1)
    taken, every = np.zeros((len(thresholds), len(indices)), bool), np.arange(len(thresholds))
    overlaps = itertools.chain.from_iterable(iou_blocks(segments, truth.segments[indices]))
    for place, iou in zip(places, overlaps, strict=True) if len(indices) else ():
        near = np.flatnonzero(iou >= thresholds.min())[::-1]  # the official evaluator gives a tie to the last
        if len(near):
            free = np.where(taken[:, near], -1, iou[near])
            best = free.argmax(axis=1)
            matched = free[every, best] >= thresholds
            place[matched] = indices[near[best[matched]]]
            taken[every[matched], near[best[matched]]] = True
    # THUMOS does not hold a miss against a detection that touches an ambiguous segment. Nor can we say that one
    # which finds an unlabelled segment has the wrong class.
    touches_ambiguous = best_iou(segments, truth.ambiguous)[:, None] > 0
    finds_unnamed = best_iou(segments, truth.segments[(labels == "") & (label != "")])[:, None] >= thresholds
    return places, (touches_ambiguous | finds_unnamed) & (places < 0)


def class_counts(truths: Truths) -> Counter[str]:
    """Unlabelled segments are a class only where no segment has a label."""
    counts = Counter(label for truth in truths.values() for label in truth.labels)
    return counts if set(counts) == {""} else Counter({label: count for label, count in counts.items() if label})


def average_precisions(truths: Truths, predictions: ByVideo, thresholds: np.ndarray) -> dict[str, np.ndarray]:
    """For each annotated class, its AP at each threshold."""
    positives = class_counts(truths)
    scores, outcomes = defaultdict(list), defaultdict(list)
    for name, predicted in predictions.items():
        by_label = defaultdict(list)
        for index in np.argsort(-predicted.scores, kind="stable"):
            by_label[predicted.labels[index]].append(index)
        for label in positives.keys() & by_label.keys():
            indices, truth = by_label[label], truths.get(name) or VideoTruth(name)
            places, is_excused = match_class(truth, predicted.segments[indices], label, thresholds)
            scores[label].append(predicted.scores[indices])
            outcomes[label].append(np.stack([places >= 0, ~is_excused]))
    found = {label: np.zeros(len(thresholds)) for label in sorted(positives)}
    for label in scores:
        order = np.argsort(-np.concatenate(scores[label]), kind="stable")
        is_right, is_counted = np.concatenate(outcomes[label], axis=1)[:, order]  # each [detection, threshold]
        found[label] = 100 * area_under_precision(is_right, is_counted) / positives[label]
    return found


def area_under_precision(rights: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Along the first axis, best first: the sum, over right detections, of the best precision from there on."""
    precision = rights.cumsum(axis=0) / np.maximum(1, counted.cumsum(axis=0))
    envelope = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    return (envelope * rights).sum(axis=0)


def precision_scores(truths: Truths, predictions: ByVideo, protocol: Protocol) -> dict[str, float]:
    thresholds = protocol.precision_thresholds
    mean = np.mean(list(average_precisions(truths, predictions, thresholds).values()), axis=0)
    reported = {f"mAP@{each}": float(mean[np.abs(thresholds - each).argmin()]) for each in protocol.reported_thresholds}
    return reported | {"average_mAP": float(mean.mean())}


def blind_pyramid(duration_seconds: float) -> Predicted:
    """The baseline that never looks at the video: half-overlapping windows of 1/k of it, longest first."""
    parts = (1, 2, 3, 4, 6, 8, 12, 16, 24)
    segments = duration_seconds * np.array([(i / 2 / k, (i / 2 + 1) / k) for k in parts for i in range(2 * k - 1)])
    return Predicted(segments, np.linspace(1, 0, len(segments)), [""] * len(segments))
