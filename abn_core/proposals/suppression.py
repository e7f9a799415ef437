"""Soft-NMS and NMS, and how many proposals to keep."""

import math
from dataclasses import dataclass

import numpy as np

from abn_core.config import Decoding
from abn_core.limits import MAX_TOP_K
from abn_core.proposals.candidates import Candidates

_BLOCK = 1024  # scores under one running maximum, so that finding the best stays short on a long video


@dataclass(frozen=True)
class Quota:
    """The best `count` proposals, and beyond those all that reach a bar."""

    count: int
    min_score: float = math.inf

    def wants(self, score: float, taken: int) -> bool:
        return taken < self.count or (taken < MAX_TOP_K and score >= self.min_score)


def suppress(
    candidates: Candidates, decoding: Decoding, quota: Quota, by_class: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kept indices, best first, and their final scores."""
    middles = candidates.segments.sum(axis=1) / 2
    if by_class:  # each class gets a stretch of the axis to itself, out of the others' reach
        middles = middles + 4 * candidates.segments.max(initial=0) * candidates.class_indices
    order = np.argsort(middles, kind="stable")
    middles, (starts, ends) = middles[order], candidates.segments[order].T.copy()
    lengths = ends - starts
    is_soft, longest = decoding.suppression == "soft", lengths.max(initial=0)
    live = np.full(len(order) + -len(order) % _BLOCK, -np.inf)
    live[: len(order)] = candidates.scores[order]
    blocks = live.reshape(-1, _BLOCK)
    block_bests = blocks.max(axis=1)
    kept, kept_scores = list[int](), list[float]()
    for _ in range(len(order)):
        block = int(block_bests.argmax())
        best = block * _BLOCK + int(blocks[block].argmax())
        if live[best] == -np.inf or not quota.wants(live[best], len(kept)):
            break
        kept.append(best)
        kept_scores.append(live[best])
        threshold, length = decoding.hard_iou, lengths[best]
        if is_soft:  # a segment that fills more of its window lets its rivals overlap it more
            share = candidates.relative_lengths[order[best]]
            threshold = decoding.low_iou + (decoding.high_iou - decoding.low_iou) * share
        # Only a neighbour can pass the threshold.
        reach = (length + min(longest, length / max(threshold, 1e-9))) / 2
        near = slice(*middles.searchsorted((middles[best] - reach, middles[best] + reach)))
        overlap = np.minimum(ends[near], ends[best]) - np.maximum(starts[near], starts[best])
        iou = overlap / (lengths[near] + length - overlap)
        rivals = (iou > threshold).nonzero()[0]
        if is_soft:
            live[near][rivals] *= np.maximum(np.exp(-(iou[rivals] ** 2) / decoding.alpha), 1e-300)
        else:
            live[near][rivals] = -np.inf
        live[best] = -np.inf
        touched = slice(min(near.start, best) // _BLOCK, max(near.stop - 1, best) // _BLOCK + 1)
        block_bests[touched] = blocks[touched].max(axis=1)
    return order[kept], np.array(kept_scores)
