"""Overlap between segments, which are [n, 2] arrays."""

from collections.abc import Iterator

import numpy as np

_PAIRS_AT_ONCE = 1 << 18


def temporal_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[len(first), len(second)]. Segments without length overlap nothing."""
    overlap = np.minimum(first[:, None, 1], second[:, 1]) - np.maximum(first[:, None, 0], second[:, 0])
    overlap = np.maximum(overlap, 0)
    union = (first[:, 1] - first[:, 0])[:, None] + (second[:, 1] - second[:, 0]) - overlap
    return np.divide(overlap, union, out=np.zeros(overlap.shape), where=union > 0)


def recall_credit(iou: np.ndarray) -> np.ndarray:
    """The share of the tIoU thresholds 0.5, 0.55 ... 0.95 that an overlap passes, without the steps."""
    return (2 * iou - 0.9).clip(0, 1)


def iou_blocks(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """`temporal_iou` a few rows at a time, so that memory grows with the segments and not with their pairs."""
    rows = max(1, _PAIRS_AT_ONCE // max(1, len(second)))
    for at in range(0, max(1, len(first)), rows):
        yield temporal_iou(first[at : at + rows], second)


def best_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `first`, its highest overlap with any of `second`."""
    return np.concatenate([block.max(axis=1, initial=0) for block in iou_blocks(first, second)])
