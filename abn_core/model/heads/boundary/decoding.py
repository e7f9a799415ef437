"""The scored segments that one window's maps offer."""

import numpy as np

from abn_core.config import Decoding
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

_CANDIDATES_PER_STEP = 16  # of `all` candidates, the weakest never reach any output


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
