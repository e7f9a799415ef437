"""The scored segments that one window's maps offer, and their pool under Soft-NMS or NMS."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from abn_core.config import Decoding
from abn_core.proposals.segments import suppress
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

# On a long video the pool is cut to its best, far more than the kept proposals could ever suppress.
_MIN_POOL, _POOL_PER_PROPOSAL = 50_000, 500
_CANDIDATES_PER_STEP = 16  # of `all` candidates, the weakest never reach any output


@dataclass(frozen=True)
class Candidates:
    segments: np.ndarray  # [n, 2] in seconds
    scores: np.ndarray
    relative_lengths: np.ndarray
    class_indices: np.ndarray  # zero when the network has no classes
    class_scores: np.ndarray

    @classmethod
    def of_cells(
        cls, cells: np.ndarray, segments: np.ndarray, scores: np.ndarray, steps: int, class_logits: np.ndarray | None
    ) -> Self:
        """`cells` are [n, 2] edges between a window's steps."""
        lengths = cells[:, 1] - cells[:, 0]
        totals = np.zeros((steps + 1, 1 if class_logits is None else class_logits.shape[1]))
        totals[1:] = 0 if class_logits is None else class_logits.cumsum(axis=0)
        logits = (totals[cells[:, 1]] - totals[cells[:, 0]]) / lengths[:, None]
        class_scores = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return cls(segments, scores, lengths / steps, logits.argmax(axis=1), class_scores)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if not parts:
            return cls(np.zeros((0, 2)), np.zeros(0), np.zeros(0), np.zeros(0, int), np.zeros(0))
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def best(self, decoding: Decoding, top_k: int, min_score: float = 0.0) -> Self:
        kept, scores = suppress(self.segments, self.scores, self.relative_lengths, decoding, top_k, min_score)
        return replace(self.take(kept), scores=scores)


def is_boundary(curve: np.ndarray) -> np.ndarray:
    """Strict local peaks, and all that is above half the maximum."""
    chosen = curve > curve.max() / 2
    chosen[1:-1] |= (curve[1:-1] > curve[:-2]) & (curve[1:-1] > curve[2:])
    return chosen


def _edge_scores(curve: np.ndarray, decoding: Decoding) -> tuple[np.ndarray, np.ndarray]:
    """A score for each of the T + 1 edges between steps, and which of them may be a boundary."""
    if decoding.candidates == "peaks":
        return np.append(curve, curve[-1]), np.append(is_boundary(curve), False)
    # Step i's label is centred half a step after edge i, so an edge takes the mean of both sides.
    padded = np.pad(curve, 1, mode="edge")
    return (padded[:-1] + padded[1:]) / 2, np.ones(len(curve) + 1, bool)


def decode_window(maps: Arrays, window: Window, duration_seconds: float, decoding: Decoding) -> Candidates:
    """`maps` are the boundary network's outputs for one window."""
    confidence, last_edge = maps["confidence"], window.last_edge(duration_seconds)
    start_scores, may_start = _edge_scores(maps["start"], decoding)
    end_scores, may_end = _edge_scores(maps["end"], decoding)
    may_start[0] = may_end[last_edge] = True  # the video's own ends always count
    may_end[last_edge - 1] |= window.closes_video  # the last end that the released programs can reach
    cells = np.argwhere(np.triu(may_start[:, None] & may_end, 1))
    segments, _, is_owned = window.place(cells, duration_seconds)
    keep = is_owned & (cells[:, 1] - cells[:, 0] <= confidence.shape[1])
    cells, segments = cells[keep], segments[keep]
    first, last = cells.T
    scores = (start_scores[first] * end_scores[last]).astype(np.float64) ** decoding.boundary_power
    regression, classification = confidence[:, last - first - 1, first].astype(np.float64)
    scores *= regression**decoding.regression_power * classification**decoding.classification_power
    chosen = np.arange(len(scores))
    if decoding.candidates == "all" and not (window.opens_video and window.closes_video):
        chosen = np.argsort(-scores, kind="stable")[: _CANDIDATES_PER_STEP * window.steps]
    return Candidates.of_cells(cells[chosen], segments[chosen], scores[chosen], window.steps, maps.get("class_logits"))


class SuppressionPool:
    def __init__(self, decoding: Decoding, top_k: int, min_score: float) -> None:
        self._decoding, self._top_k, self._min_score = decoding, top_k, min_score
        self._parts: list[Candidates] = []
        self._added = 0

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        self._parts.append(decode_window(maps, window, duration_seconds, self._decoding))
        self._added += len(self._parts[-1].scores)
        size = max(_MIN_POOL, _POOL_PER_PROPOSAL * self._top_k)
        if self._added > 2 * (_MIN_POOL if self._min_score else size):
            pool = Candidates.joined(self._parts)
            count = min(size, max(1, int((pool.scores >= self._min_score).sum())))
            self._parts, self._added = [pool.take(np.sort(np.argsort(-pool.scores, kind="stable")[:count]))], 0

    def forget_before(self, seconds: float) -> None:
        pool = Candidates.joined(self._parts)
        self._parts = [pool.take((pool.segments.mean(axis=1) >= seconds) & (pool.scores >= self._min_score))]

    def best(self) -> Candidates:
        pool = Candidates.joined(self._parts)
        return pool.best(self._decoding, self._top_k, min(self._min_score, pool.scores.max(initial=0)))
