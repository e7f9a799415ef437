"""Gathers what a video's windows offer, and chooses among all of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from abn_core.calibration import Calibration
from abn_core.config import Decoding, NetworkConfig
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.suppression import Quota, suppress
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

# On a long video the pool is cut to its best, far more than the kept proposals could ever suppress.
_MIN_POOL, _POOL_PER_PROPOSAL = 50_000, 500


class Pool(Protocol):
    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None: ...

    def forget_before(self, seconds: float) -> None:
        """Lets go of segments with an earlier middle."""

    def best(self) -> Candidates:
        """Best first, as many as its quota asks for."""


class SuppressionPool:
    """Chooses by Soft-NMS or NMS."""

    def __init__(
        self,
        decode: Callable[[Arrays, Window, float], Candidates],
        decoding: Decoding,
        quota: Quota,
        by_class: bool = False,
    ) -> None:
        self._by_class = by_class
        self._decode, self._decoding, self._quota = decode, decoding, quota
        self._parts: list[Candidates] = []
        self._added, self._kept = 0, 0

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        found = self._decode(maps, window, duration_seconds)
        self._parts.append(found)
        self._added += len(found.scores)
        if self._added > max(2 * _MIN_POOL, self._kept):
            self._parts = [self._strongest()]
            self._added, self._kept = 0, len(self._parts[0].scores)

    def _strongest(self) -> Candidates:
        pool = Candidates.joined(self._parts)
        reaching = int((pool.scores >= self._quota.min_score).sum())
        count = max(_MIN_POOL, _POOL_PER_PROPOSAL * self._quota.count, reaching)
        return pool.take(np.sort(np.argsort(-pool.scores, kind="stable")[:count]))

    def forget_before(self, seconds: float) -> None:
        pool = Candidates.joined(self._parts)
        is_wanted = pool.scores >= self._quota.min_score
        self._parts = [pool.take((pool.segments.mean(axis=1) >= seconds) & is_wanted)]

    def best(self) -> Candidates:
        pool = Candidates.joined(self._parts)
        kept, scores = suppress(pool, self._decoding, self._quota, self._by_class)
        return replace(pool.take(kept), scores=scores)


class _CalibratedPool:
    """Gives chances in place of the head's scores. Suppression comes first, as it does for the calibration."""

    def __init__(self, pool: Pool, calibration: Calibration) -> None:
        self._pool, self._calibration = pool, calibration

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None:
        self._pool.add(maps, window, duration_seconds)

    def forget_before(self, seconds: float) -> None:
        self._pool.forget_before(seconds)

    def best(self) -> Candidates:
        found = self._pool.best()
        return replace(found, scores=self._calibration.chances(found.scores))


def open_pool(network: NetworkConfig, quota: Quota) -> Pool:
    if network.calibration is None:
        return network.head.new_pool(quota)
    if quota.min_score <= 1:
        quota = replace(quota, min_score=network.calibration.score_with(quota.min_score))
    return _CalibratedPool(network.head.new_pool(quota), network.calibration)
