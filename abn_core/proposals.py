"""From fused snippet features to scored segments. Training, `predict` and the client all come through here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from abn_core.config import Decoding, NetworkConfig
from abn_core.segments import suppress
from abn_core.stages import BOUNDARY_BATCH, Arrays
from abn_core.windows import Timeline, Window, plan_windows

_BLIND_LENGTH_POWER = 0.4
# On a long video the pool is cut to its best, far more than the kept proposals could ever suppress.
_MIN_POOL, _POOL_PER_PROPOSAL = 50_000, 500
_CANDIDATES_PER_STEP = 16  # of `all` candidates, the weakest never reach any output

BoundaryFunction = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Candidates:
    segments: np.ndarray  # [n, 2] in seconds
    scores: np.ndarray
    relative_lengths: np.ndarray
    class_indices: np.ndarray  # zero when the network has no classes
    class_scores: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def best(self, decoding: Decoding, top_k: int, min_score: float = 0.0) -> Self:
        kept, scores = suppress(self.segments, self.scores, self.relative_lengths, decoding, top_k, min_score)
        return replace(self.take(kept), scores=scores)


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
    steps, confidence = window.steps, maps["confidence"]
    start_scores, may_start = _edge_scores(maps["start"], decoding)
    end_scores, may_end = _edge_scores(maps["end"], decoding)
    last_edge = max(1, min(steps, round((duration_seconds - window.start_seconds) / window.step_seconds)))
    # The video's own ends always count. A window's edge inside the video would only cut an action short.
    may_start[0], may_end[last_edge], may_end[last_edge + 1 :] = window.opens_video, window.closes_video, False
    may_end[last_edge - 1] |= window.closes_video  # the last end that the released programs can reach
    first, last = np.nonzero(np.triu(may_start[:, None] & may_end, 1))
    segments = np.minimum(
        window.start_seconds + np.stack([first, last], axis=1) * window.step_seconds, duration_seconds
    )
    if window.closes_video:
        segments[last == last_edge, 1] = duration_seconds
    middles, lengths = segments.sum(axis=1) / 2 + 1e-6, last - first
    keep = (lengths <= confidence.shape[1]) & (lengths * window.step_seconds >= window.min_length_seconds - 1e-6)
    keep &= (window.owned_seconds[0] <= middles) & (middles < window.owned_seconds[1])
    first, last, lengths, segments = first[keep], last[keep], lengths[keep], segments[keep]
    scores = (start_scores[first] * end_scores[last]).astype(np.float64) ** decoding.boundary_power
    regression, classification = confidence[:, lengths - 1, first].astype(np.float64)
    scores *= regression**decoding.regression_power * classification**decoding.classification_power
    # A network can be sure and wrong. Once its own guesses run out, this spreads the rest over the video.
    blind_scores = (lengths * window.step_seconds / window.time_scale[1]) ** _BLIND_LENGTH_POWER
    scores += decoding.blind_share * (blind_scores - scores)
    chosen = np.arange(len(scores))
    if decoding.candidates == "all" and not (window.opens_video and window.closes_video):
        chosen = np.argsort(-scores, kind="stable")[: _CANDIDATES_PER_STEP * steps]
    first, last, lengths = first[chosen], last[chosen], lengths[chosen]
    totals = np.pad(maps.get("class_logits", np.zeros((steps, 1))).cumsum(axis=0), ((1, 0), (0, 0)))
    logits = (totals[last] - totals[first]) / lengths[:, None]
    class_scores = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    return Candidates(segments[chosen], scores[chosen], lengths / steps, logits.argmax(axis=1), class_scores)


def window_maps(
    boundary: BoundaryFunction, features: np.ndarray, timeline: Timeline, windows: Sequence[Window], dropped: int = 0
) -> Iterator[tuple[Window, Arrays]]:
    """Runs the boundary network on each window. `features` lacks the first `dropped` snippets of a live source."""
    for at in range(0, len(windows), BOUNDARY_BATCH):
        batch = windows[at : at + BOUNDARY_BATCH]
        resampled = [  # not `@`: the BLAS threads would go on spinning on the cores that the network needs next
            np.einsum("sn,nf->sf", weights, features[rows.start - dropped : rows.stop - dropped])
            for rows, weights in map(timeline.resampling, batch)
        ]
        time_scale = np.array([window.time_scale for window in batch], np.float32)
        outputs = boundary({"features": np.stack(resampled).astype(np.float32), "time_scale": time_scale})
        for index, window in enumerate(batch):
            yield window, {name: array[index] for name, array in outputs.items()}


@dataclass(frozen=True)
class BoundaryCurves:
    """The start and end probabilities of the finest level."""

    seconds: np.ndarray
    start: np.ndarray
    end: np.ndarray


def propose(
    boundary: BoundaryFunction,
    features: np.ndarray,
    timeline: Timeline,
    network: NetworkConfig,
    top_k: int,
    min_score: float = 0.0,
) -> tuple[Candidates, BoundaryCurves]:
    """The best proposal is returned even if it is under `min_score`."""
    pool_size, pooled = max(_MIN_POOL, _POOL_PER_PROPOSAL * top_k), 0
    windows, parts, curves = plan_windows(timeline.duration_seconds, network), [], []
    for window, maps in window_maps(boundary, features, timeline, windows):
        parts.append(decode_window(maps, window, timeline.duration_seconds, network.decoding))
        pooled += len(parts[-1].scores)
        if pooled > 2 * pool_size or (min_score and pooled > 2 * _MIN_POOL):
            pool = Candidates.joined(parts)
            count = min(pool_size, max(1, int((pool.scores >= min_score).sum())))
            parts, pooled = [pool.take(np.sort(np.argsort(-pool.scores, kind="stable")[:count]))], 0
        if window.step_seconds == windows[0].step_seconds:
            seconds = window.start_seconds + (np.arange(window.steps) + 0.5) * window.step_seconds
            low, high = window.owned_seconds
            owned = (low <= seconds) & (seconds < min(high, timeline.duration_seconds))
            curves.append(np.stack([seconds, maps["start"], maps["end"]])[:, owned])
    pool = Candidates.joined(parts)
    best = pool.best(network.decoding, top_k, min(min_score, pool.scores.max(initial=0)))
    return best, BoundaryCurves(*np.concatenate(curves, axis=1))
