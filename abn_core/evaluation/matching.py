"""Pairs each detection with the annotated segment that it finds."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from abn_core.evaluation.metrics import match_class
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.results import Predicted

EVENT_IOU = 0.5


@dataclass(frozen=True)
class Matches:
    """One row a detection, best first. Those that count as neither right nor wrong are left out."""

    videos: np.ndarray  # indices
    labels: np.ndarray
    scores: np.ndarray
    segments: np.ndarray
    found: np.ndarray  # [n, 2]: the annotated segment, or NaN for a false alarm

    @property
    def is_right(self) -> np.ndarray:
        return ~np.isnan(self.found[:, 0])

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(getattr(self, each.name)[chosen] for each in fields(self)))


def match(truths: Mapping[str, VideoTruth], predictions: Mapping[str, Predicted]) -> Matches:
    """A detection is right if it reaches `EVENT_IOU` with a segment of its class that no better one took."""
    parts = [Matches(np.zeros(0, int), np.zeros(0, object), np.zeros(0), np.zeros((0, 2)), np.zeros((0, 2)))]
    for video, (name, truth) in enumerate(truths.items()):
        if name not in predictions:
            continue
        ranked = predictions[name].best_first()
        labels = np.array(ranked.labels, object)
        for label in sorted(set(ranked.labels)):
            segments, scores = ranked.segments[labels == label], ranked.scores[labels == label]
            places, is_excused = (each[:, 0] for each in match_class(truth, segments, label, np.array([EVENT_IOU])))
            found = np.concatenate([truth.segments, [[np.nan, np.nan]]])[places]
            rows = Matches(np.full(len(scores), video), np.full(len(scores), label, object), scores, segments, found)
            parts.append(rows.take(~is_excused))
    joined = Matches(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Matches)))
    return joined.take(np.argsort(-joined.scores, kind="stable"))
