"""Overlap between segments, and suppression of the ones that repeat a better one. Segments are [n, 2] arrays."""

import numpy as np

from abn_core.config import Decoding


def temporal_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[len(first), len(second)]. Segments without length overlap nothing."""
    overlap = np.minimum(first[:, None, 1], second[:, 1]) - np.maximum(first[:, None, 0], second[:, 0])
    overlap = np.maximum(overlap, 0)
    union = (first[:, 1] - first[:, 0])[:, None] + (second[:, 1] - second[:, 0]) - overlap
    return np.divide(overlap, union, out=np.zeros(overlap.shape), where=union > 0)


def recall_credit(iou: np.ndarray) -> np.ndarray:
    """The share of the tIoU thresholds 0.5, 0.55 ... 0.95 that an overlap passes, without the steps."""
    return (2 * iou - 0.9).clip(0, 1)


def suppress(
    segments: np.ndarray,
    scores: np.ndarray,
    relative_lengths: np.ndarray,
    decoding: Decoding,
    top_k: int,
    min_score: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Soft-NMS or NMS. Returns the kept indices, best first, and their final scores.

    `relative_lengths` are shares of each segment's window; Soft-NMS lets a long segment's rivals overlap it more.
    """
    middles = segments.sum(axis=1) / 2
    order = np.argsort(middles, kind="stable")
    middles, starts, ends = middles[order], segments[order, 0], segments[order, 1]
    lengths, live = ends - starts, scores[order].astype(np.float64)
    is_soft, longest = decoding.suppression == "soft", lengths.max(initial=0)
    kept, kept_scores = [], []
    for _ in range(min(top_k, len(live))):
        best = int(live.argmax())
        if not live[best] >= min_score:
            break
        kept.append(best)
        kept_scores.append(live[best])
        threshold, length = decoding.hard_iou, lengths[best]
        if is_soft:
            threshold = decoding.low_iou + (decoding.high_iou - decoding.low_iou) * relative_lengths[order[best]]
        # Only a neighbour can pass the threshold, which keeps each step short on a long video.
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
    return order[kept], np.array(kept_scores)
