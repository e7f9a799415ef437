"""Scored segments, before they have names."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np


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
