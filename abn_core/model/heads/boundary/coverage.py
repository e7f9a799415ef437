"""Coverage for a boundary network, whose second confidence map then gives the chance that each cell is an action."""

import math
from functools import lru_cache

import numpy as np

from abn_core.config import Decoding
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.coverage import Gains, cover
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays


@lru_cache(maxsize=2)
def _grid(steps: int, durations: int) -> tuple[np.ndarray, np.ndarray]:
    """Every cell's edges, and the recall that proposing one earns if another is the action."""
    cells = np.argwhere(np.tri(steps + 1, k=durations) > np.tri(steps + 1))
    return cells, recall_credit(temporal_iou(cells, cells)).astype(np.float32)


class _CellBelief:
    def __init__(self, maps: Arrays, window: Window, duration_seconds: float, power: float) -> None:
        self.window, self._duration_seconds, self._class_logits = window, duration_seconds, maps.get("class_logits")
        self._cells, self._credits = _grid(window.steps, maps["confidence"].shape[1])
        first, last = self._cells.T
        self._chances = maps["confidence"][1, last - first - 1, first] ** power
        self.has_offers = window.place(self._cells, duration_seconds)[2].any()
        self.highest_score = self.score(self.gains().best()[0]) if self.has_offers else 0.0

    def gains(self) -> Gains:
        segments, is_inside, is_owned = self.window.place(self._cells, self._duration_seconds)
        return Gains(segments, self._chances * is_inside, np.flatnonzero(is_owned), self._credits)

    def score(self, gain: float) -> float:
        return -math.expm1(-gain)  # from an expected count to the chance of any

    def proposal(self, place: int, segment: np.ndarray, score: float) -> Candidates:
        cells, steps = self._cells[[place]], self.window.steps
        return Candidates.of_cells(cells, segment[None], np.array([score]), steps, self._class_logits)


class CoveragePool:
    def __init__(self, decoding: Decoding, quota: Quota) -> None:
        self._power, self._quota = decoding.density_power, quota
        self._beliefs: list[_CellBelief] = []

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        if (belief := _CellBelief(maps, window, duration_seconds, self._power)).has_offers:
            self._beliefs.append(belief)

    def forget_before(self, seconds: float) -> None:
        self._beliefs = [each for each in self._beliefs if each.window.owned_seconds[1] >= seconds]

    def best(self) -> Candidates:
        return cover(self._beliefs, self._quota, Candidates.joined([]))
