"""What a window of the detection head should predict."""

import numpy as np

from abn_core.model.heads import NO_CLASS, Actions
from abn_core.model.heads.detection.settings import LONGEST_STRIDES, SHORTEST_STRIDES, anchors
from abn_core.proposals.segments import temporal_iou
from abn_core.stages import Arrays

_CENTRE_STRIDES = 1.5  # anchors this near to an action's middle are taught it
_VISIBLE_SHARE = 0.6  # of an action that the window cuts; with less, it is taught as neither action nor background
_SAME_SPAN_IOU = 0.7


def _covered(segments: np.ndarray, steps: int) -> np.ndarray:
    """[step, segment]: the share of each step that lies inside."""
    at = np.arange(steps)[:, None]
    return (np.minimum(at + 1, segments[:, 1]) - np.maximum(at, segments[:, 0])).clip(0, 1)


def _boundary_curve(places: np.ndarray, lengths: np.ndarray, steps: int) -> np.ndarray:
    spreads = np.clip(lengths / 12, 0.7, 3)
    distances = (np.arange(steps)[:, None] + 0.5 - places) / spreads
    return np.exp(-(distances**2) / 2).max(axis=1, initial=0)


def _assigned(segments: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The anchors that are taught an action, and which one: that with the nearest middle."""
    centres, strides = (each[:, None] for each in anchors(steps))
    lengths = np.diff(segments).T / strides  # [anchor, action], in strides
    offsets = np.abs(centres - segments.mean(axis=1)) / strides
    suits_level = ((lengths >= SHORTEST_STRIDES) | (strides == 1)) & (lengths < LONGEST_STRIDES)
    is_central = offsets <= np.clip(lengths / 2, 0.5, _CENTRE_STRIDES)
    offsets = np.where(suits_level & is_central, offsets, np.inf)
    taught = np.flatnonzero(np.isfinite(offsets.min(axis=1, initial=np.inf)))
    return taught, offsets[taught].argmin(axis=1) if len(taught) else taught


def window_targets(actions: Actions, steps: int, class_count: int) -> Arrays:
    """`actions` are measured in steps from the window's start. Without classes, all actions are of one kind."""
    is_near = (actions.segments[:, 1] > 0) & (actions.segments[:, 0] < steps)
    whole, classes = actions.segments[is_near], actions.classes[is_near]
    memberships = classes[:, None] == np.arange(class_count) if class_count else np.ones((len(whole), 1), bool)
    segments, lengths = whole.clip(0, steps), np.diff(whole)[:, 0]
    is_seen = np.diff(segments)[:, 0] >= _VISIBLE_SHARE * lengths
    is_unnamed = (classes == NO_CLASS) & (class_count > 0)
    centres, strides = anchors(steps)

    taught, chosen = _assigned(segments[is_seen], steps)
    spans = segments[is_seen][chosen]
    distances = np.zeros((len(centres), 2), np.float32)
    distances[taught] = np.stack([centres[taught] - spans[:, 0], spans[:, 1] - centres[taught]], axis=1).clip(min=0.01)
    anchor_classes = np.zeros((len(centres), memberships.shape[1]), np.float32)
    anchor_classes[taught] = (temporal_iou(spans, segments) >= _SAME_SPAN_IOU) @ memberships

    doubtful = np.concatenate([actions.ambiguous, whole[is_unnamed]])
    unscored = np.concatenate([doubtful, whole[~is_seen]])
    is_unscored = ((unscored[:, 0] < centres[:, None]) & (centres[:, None] < unscored[:, 1])).any(axis=1)
    return {
        "classes": anchor_classes,
        "distances": distances,
        "strides": strides.astype(np.float32),
        "counted_anchors": ~is_unscored | anchor_classes.any(axis=1),
        "presence": (_covered(segments, steps) @ memberships).clip(max=1).astype(np.float32),
        "start": _boundary_curve(whole[:, 0], lengths, steps).astype(np.float32),
        "end": _boundary_curve(whole[:, 1], lengths, steps).astype(np.float32),
        "counted_steps": ~_covered(doubtful, steps).any(axis=1),
    }
