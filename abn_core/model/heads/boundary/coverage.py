"""Soft suppression that follows the network's belief: each proposal adds the most expected recall to those before it.

The second confidence map gives the chance that each cell is an action. Where that is sharp, a few proposals use it
up and the rest go elsewhere; where it is vague, they spread out. Soft-NMS has one fixed decay for both.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from abn_core.config import Decoding
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

_MIN_SCORE = 1e-30


@lru_cache(maxsize=2)
def _grid(steps: int, durations: int) -> tuple[np.ndarray, np.ndarray]:
    """Every cell's edges, and the recall that proposing one earns if another is the action."""
    cells = np.argwhere(np.tri(steps + 1, k=durations) > np.tri(steps + 1))
    return cells, recall_credit(temporal_iou(cells, cells)).astype(np.float32)


@dataclass(frozen=True)
class _Belief:
    window: Window
    duration_seconds: float
    chances: np.ndarray  # of each cell
    class_logits: np.ndarray | None


class _Gains:
    """What each of a window's cells would add. Made only for windows that come near the top."""

    def __init__(self, belief: _Belief, durations: int) -> None:
        self._belief, (self._cells, self._credits) = belief, _grid(belief.window.steps, durations)
        self._segments, is_inside, is_owned = belief.window.place(self._cells, belief.duration_seconds)
        self._chances, self._owned = belief.chances * is_inside, np.flatnonzero(is_owned)
        self._earned = np.zeros(len(self._cells), np.float32)

    def discount(self, proposals: list[np.ndarray]) -> None:
        credits = recall_credit(temporal_iou(np.reshape(proposals, (-1, 2)), self._segments))
        np.maximum(self._earned, credits.max(axis=0, initial=0), out=self._earned)

    def best(self) -> tuple[float, int]:
        """The highest score and its cell; a negative score if the window proposes nothing."""
        if not len(self._owned):
            return -1.0, 0
        added = self._credits[self._owned]
        added -= self._earned
        # Not `@`: the BLAS threads would go on spinning on the cores that the network needs next.
        gains = np.einsum("pc,c->p", np.maximum(added, 0, out=added), self._chances)
        scores = -np.expm1(-gains.astype(np.float64))  # from an expected count to the chance of any
        return float(scores.max()), int(self._owned[scores.argmax()])

    def take(self, cell: int, score: float) -> Candidates:
        np.maximum(self._earned, self._credits[cell], out=self._earned)  # exact, where seconds would round
        steps, class_logits = self._belief.window.steps, self._belief.class_logits
        return Candidates.of_cells(self._cells[[cell]], self._segments[[cell]], np.array([score]), steps, class_logits)


class CoveragePool:
    def __init__(self, decoding: Decoding, durations: int, quota: Quota) -> None:
        self._power, self._durations, self._quota = decoding.density_power, durations, quota
        self._beliefs: list[tuple[tuple[float, int], _Belief]] = []  # each with its best score and cell

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        first, last = _grid(window.steps, self._durations)[0].T
        chances = maps["confidence"][1, last - first - 1, first] ** self._power
        belief = _Belief(window, duration_seconds, chances, maps.get("class_logits"))
        self._beliefs.append((_Gains(belief, self._durations).best(), belief))

    def forget_before(self, seconds: float) -> None:
        self._beliefs = [(best, each) for best, each in self._beliefs if each.window.owned_seconds[1] >= seconds]

    def best(self) -> Candidates:
        """Scores only fall, so a window is brought up to date only when its last known score is the highest."""
        queue = sorted((-score, index, cell) for index, ((score, cell), _) in enumerate(self._beliefs))
        spans = np.reshape([(each.window.start_seconds, each.window.end_seconds) for _, each in self._beliefs], (-1, 2))
        opened: dict[int, _Gains] = {}
        unseen: dict[int, list[np.ndarray]] = defaultdict(list)
        found: list[Candidates] = []
        while queue:
            loss, index, cell = queue[0]
            if -loss < (_MIN_SCORE if found else 0) or not self._quota.wants(-loss, len(found)):
                break
            if index not in opened:
                opened[index] = _Gains(self._beliefs[index][1], self._durations)
            if index not in unseen:
                found.append(opened[index].take(cell, -loss))
                start, end = segment = found[-1].segments[0]
                for overlapping in np.flatnonzero((spans[:, 0] < end) & (start < spans[:, 1])).tolist():
                    unseen[overlapping].append(segment)
            opened[index].discount(unseen.pop(index))
            score, cell = opened[index].best()
            heapq.heapreplace(queue, (-score, index, cell))
        return Candidates.joined(found)
