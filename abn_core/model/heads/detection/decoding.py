"""The scored segments that one window's anchors offer. Edges are [n, 2], in steps from the window's start."""

import numpy as np

from abn_core.model.heads.detection.settings import anchors
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.segments import temporal_iou
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays

_OFFERS_PER_ANCHOR = 2  # on average, of all its classes
_VOTING_IOU = 0.4
# How far an edge may move to a peak of its curve, as a share of the segment's length.
_NEAR_REACH, _FAR_REACH = 0.15, 0.4
_NEAR_SHARPNESS, _FAR_SHARPNESS = 1, 8
_FAR_SCORE_SHARE = 0.6
_PRESENCE_POWER, _BOUNDARY_POWER, _RIVAL_POWER = 0.2, 0.2, 0.5
_OFFSETS = np.linspace(-1, 1, 17)


def _voted(edges: np.ndarray, all_edges: np.ndarray, class_scores: np.ndarray) -> np.ndarray:
    """The mean of the anchors' segments that overlap each. `class_scores` is [n, anchor], for each one's class."""
    votes = np.maximum(temporal_iou(edges, all_edges) - _VOTING_IOU, 0) * (class_scores + 1e-9) ** 2
    return np.einsum("na,ae->ne", votes, all_edges) / votes.sum(axis=1, keepdims=True)


def _curve_at(places: np.ndarray, curve: np.ndarray) -> np.ndarray:
    return np.interp(places, np.arange(len(curve)) + 0.5, curve)


def _drawn_to_peaks(edges: np.ndarray, maps: Arrays, reach: float, sharpness: float) -> np.ndarray:
    """Each edge moves to the weighted middle of its curve nearby, but never as far as the segment's own middle."""
    lengths = np.diff(edges)  # [n, 1]
    moves = np.minimum(np.maximum(reach * lengths, 1), 0.45 * lengths) * _OFFSETS  # [n, offset]
    moved = []
    for edge, curve in zip(edges.T, (maps["start"], maps["end"]), strict=True):
        places = edge[:, None] + moves
        weights = ((_curve_at(places, curve) + 1e-6) * np.exp(-(_OFFSETS**2) / 4)) ** sharpness
        moved.append((weights * places).sum(axis=1) / weights.sum(axis=1))
    return np.stack(moved, axis=1)


def _mean_presence(edges: np.ndarray, classes: np.ndarray, presence: np.ndarray) -> np.ndarray:
    """Of each segment's class, over its steps."""
    totals = np.concatenate([np.zeros((1, presence.shape[1])), presence.cumsum(axis=0, dtype=np.float64)])
    steps, columns = np.minimum(edges.astype(int), len(presence) - 1), classes[:, None]
    sums = totals[steps, columns] + (edges - steps) * presence[steps, columns]  # from the window's start to each edge
    return (np.diff(sums) / np.diff(edges))[:, 0].clip(0, 1)


def decode_window(maps: Arrays, window: Window, duration_seconds: float) -> Candidates:
    centres, _ = anchors(window.steps)
    last_edge = min(window.steps, (duration_seconds - window.start_seconds) / window.step_seconds)
    all_edges = (centres[:, None] + maps["distances"] * (-1, 1)).clip(0, last_edge)
    # A segment belongs to the window that owns its anchor: two windows might disagree about its middle.
    anchor_seconds, (low, high) = window.start_seconds + centres * window.step_seconds, window.owned_seconds
    is_owned = (low <= anchor_seconds) & (anchor_seconds < high) & (centres < max(last_edge, 1))
    owned = np.flatnonzero(is_owned & (all_edges[:, 1] > all_edges[:, 0]))

    offers = maps["class_scores"][owned].astype(np.float64)  # [owned anchor, class]
    best = np.argsort(-offers, axis=None, kind="stable")[: _OFFERS_PER_ANCHOR * len(owned)]
    rows, classes = np.unravel_index(best, offers.shape)
    beside_best_class = offers[rows, classes] / (offers.max(axis=1, initial=0)[rows] + 1e-12)
    scores = offers[rows, classes] * beside_best_class**_RIVAL_POWER

    # Each offer comes twice: where its neighbours agree it is, and, less likely, between the clearest boundaries.
    own = all_edges[owned[rows]]
    agreed = _voted(own, all_edges, maps["class_scores"].T[classes])
    near = _drawn_to_peaks(agreed, maps, _NEAR_REACH, _NEAR_SHARPNESS)
    far = _drawn_to_peaks(own, maps, _FAR_REACH, _FAR_SHARPNESS)
    edges = np.concatenate([near, far]).clip(0, last_edge)
    scores, classes = np.concatenate([scores, _FAR_SCORE_SHARE * scores]), np.tile(classes, 2)

    lengths_seconds = np.diff(edges)[:, 0] * window.step_seconds
    fits = (window.min_length_seconds < lengths_seconds) & (lengths_seconds <= window.max_length_seconds)
    edges, scores, classes = edges[fits], scores[fits], classes[fits]
    presence = _mean_presence(edges, classes, maps["presence"])
    boundaries = _curve_at(edges[:, 0], maps["start"]) * _curve_at(edges[:, 1], maps["end"])
    scores = scores * presence**_PRESENCE_POWER * boundaries**_BOUNDARY_POWER
    segments = np.minimum(window.start_seconds + edges * window.step_seconds, duration_seconds)
    return Candidates(segments, scores, np.diff(edges)[:, 0] / window.steps, classes, presence)
