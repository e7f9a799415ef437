"""Low-scored proposals around the detections, for where their edges may really be.

Soft-NMS leaves few rows near a detection, and fills a long list with ones that have next to no chance. These take
their place, and raise recall at strict overlaps.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from abn_core.config import Decoding
from abn_core.model.heads.detection.decoding import decode_window
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.coverage import Gains, cover
from abn_core.proposals.pools import SuppressionPool
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

_PLACES_PER_STEP, _PLACES_PER_OFFER = 3, 3
_EDGE_DOUBT, _LEAST_DOUBT_STEPS = 0.08, 0.15  # the first is a share of the segment's length
# A score is a small share of a root of the gain. That keeps it under the detections, whose order decides mAP.
_SCORE_SHARE, _GAIN_POWER = 0.06, 0.4
_SHARE_OF_BEST = 0.5  # the most that one scores beside its window's best candidate


@cache
def _edge_errors(count: int) -> np.ndarray:
    """[count, 2], the same for every window."""
    return np.random.default_rng(0).laplace(size=(count, 2))


class _ScatteredBelief:
    """Places drawn from a window's candidates by their scores, with some error in each edge."""

    def __init__(self, candidates: Candidates, window: Window, duration_seconds: float) -> None:
        count, totals = _PLACES_PER_STEP * window.steps, candidates.scores.cumsum()
        drawn = candidates.take(totals.searchsorted((np.arange(count) + 0.5) / count * totals[-1]))
        doubts_seconds = _EDGE_DOUBT * np.diff(drawn.segments) + _LEAST_DOUBT_STEPS * window.step_seconds
        places = drawn.segments + doubts_seconds * _edge_errors(count)
        places = places.clip(window.start_seconds, min(window.end_seconds, duration_seconds))
        lengths_seconds = np.diff(places)[:, 0]
        fits = (window.min_length_seconds < lengths_seconds) & (lengths_seconds <= window.max_length_seconds)
        offers = np.flatnonzero(fits)[::_PLACES_PER_OFFER]
        self._offered = replace(drawn, segments=places).take(offers)
        self._others, self._chance = np.delete(places, offers, axis=0), totals[-1] / count
        self.has_offers = bool(len(offers))
        self.window = window
        self.highest_score = min(self.score(totals[-1]), _SHARE_OF_BEST * float(candidates.scores.max()))

    def gains(self) -> Gains:
        offered = self._offered.segments
        places = np.concatenate([offered, self._others])
        credits = recall_credit(temporal_iou(offered, places)).astype(np.float32)
        return Gains(places, np.full(len(places), self._chance, np.float32), np.arange(len(offered)), credits)

    def score(self, gain: float) -> float:
        return float(_SCORE_SHARE * gain**_GAIN_POWER)

    def proposal(self, place: int, segment: np.ndarray, score: float) -> Candidates:
        return replace(self._offered.take(np.array([place])), scores=np.array([score]))


class PoolWithAlternatives:
    def __init__(self, decoding: Decoding, quota: Quota) -> None:
        self._detections, self._quota = SuppressionPool(self._decoded, decoding, quota, by_class=True), quota
        self._beliefs: list[_ScatteredBelief] = []

    def _decoded(self, maps: Arrays, window: Window, duration_seconds: float) -> Candidates:
        candidates = decode_window(maps, window, duration_seconds)
        if candidates.scores.any():
            belief = _ScatteredBelief(candidates, window, duration_seconds)
            if belief.has_offers:
                self._beliefs.append(belief)
        return candidates

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        self._detections.add(maps, window, duration_seconds)

    def forget_before(self, seconds: float) -> None:
        self._detections.forget_before(seconds)
        self._beliefs = [each for each in self._beliefs if each.window.owned_seconds[1] >= seconds]

    def best(self) -> Candidates:
        return cover(self._beliefs, self._quota, self._detections.best())
