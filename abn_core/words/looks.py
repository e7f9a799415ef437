"""How much stretches of video look like words, by their CLIP embeddings."""

import numpy as np

from abn_core.proposals.windows import Timeline
from abn_core.words.products import dot_products

_LOGIT_SCALE = 100.0  # CLIP's own
_USUAL_COSINE, _USUAL_DEVIATION = 0.17, 0.025  # of X-CLIP, for a stored model that has no reference words
_BEHIND_BEST_WEIGHT = 0.3
_RUN_LEVELS = (2.0, 3.0, 4.0)  # of standing
_ROWS_AT_ONCE = 1024


def segment_embeddings(
    embeddings: np.ndarray, timeline: Timeline, segments: np.ndarray, dropped: int = 0
) -> np.ndarray:
    """The direction of each segment's mean. Rows are summed once, however many segments share them."""
    spans = (timeline.spans(segments) - dropped).clip(0, len(embeddings))
    edges, places = np.unique(spans, return_inverse=True)
    totals = np.zeros((len(edges), embeddings.shape[1]))
    if len(edges) > 1:
        parts = np.add.reduceat(embeddings[: edges[-1]], edges[:-1], dtype=np.float32)
        np.cumsum(parts, axis=0, out=totals[1:])
    sums = (totals[places[:, 1]] - totals[places[:, 0]]).astype(np.float32)
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9)


def shares(cosines: np.ndarray) -> np.ndarray:
    """[n, words]: CLIP's own choice among the words on offer."""
    odds = np.exp(_LOGIT_SCALE * (cosines - cosines.max(axis=1, keepdims=True)))
    return odds / odds.sum(axis=1, keepdims=True)


class Looks:
    """A word's standing is how many deviations its cosine lies above those of a long list of reference words.

    A cosine alone rises and falls with the scene. A standing means the same in every video, and it drops where one of
    the reference words is the better description.
    """

    def __init__(self, words: np.ndarray, reference: np.ndarray | None) -> None:
        self._words, self._reference = words, reference

    def cosines(self, rows: np.ndarray) -> np.ndarray:
        return dot_products(rows, self._words)

    def standings(self, rows: np.ndarray) -> np.ndarray:
        """[n, width] unit rows to [n, words]."""
        cosines = self.cosines(rows)
        if self._reference is None:
            return (cosines - _USUAL_COSINE) / _USUAL_DEVIATION
        usual = dot_products(rows, self._reference)
        behind_best = np.maximum(usual.max(axis=1, keepdims=True) - cosines, 0)
        above_mean = cosines - usual.mean(axis=1, keepdims=True)
        return (above_mean - _BEHIND_BEST_WEIGHT * behind_best) / (usual.std(axis=1, keepdims=True) + 1e-6)

    def runs(self, rows: np.ndarray, longest_rows: int) -> np.ndarray:
        """[n, 2] ranges of rows over which one word is the best, and stands high."""
        best_words, best_standings = np.zeros(len(rows), int), np.zeros(len(rows))
        for at in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(at, at + _ROWS_AT_ONCE)
            standings = self.standings(rows[part])
            best_words[part], best_standings[part] = standings.argmax(axis=1), standings.max(axis=1)
        runs = set()
        for level in _RUN_LEVELS:
            words = np.where(best_standings >= level, best_words, -1)
            edges = np.flatnonzero(np.diff(words, prepend=-1, append=-1))
            for first, last in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
                if words[first] >= 0:
                    runs |= {(at, min(at + longest_rows, last)) for at in range(first, last, longest_rows)}
        return np.array(sorted(runs), int).reshape(-1, 2)
