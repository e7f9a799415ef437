"""What a window of the boundary network should predict."""

import numpy as np

from abn_core.model.heads import NO_CLASS, Actions
from abn_core.proposals.segments import best_iou, recall_credit
from abn_core.stages import Arrays


def valid_cells(steps: int, durations: int) -> np.ndarray:
    """[start, duration]: whether the segment ends inside the window."""
    return np.arange(steps)[:, None] + np.arange(durations) < steps


def _boundary_labels(boundaries: np.ndarray, steps: int) -> np.ndarray:
    """The largest share of each step's anchor [i - 0.5, i + 1.5] that lies within 1.5 steps of a boundary."""
    at = np.arange(steps)[:, None]
    overlap = np.minimum(at + 1.5, boundaries + 1.5) - np.maximum(at - 0.5, boundaries - 1.5)
    return (overlap / 2).max(axis=1, initial=0)


def _density_labels(segments: np.ndarray, steps: int, durations: int) -> np.ndarray:
    """[duration, start]: each segment's unit of mass, shared among the four cells around it."""
    start, length = np.arange(steps), np.arange(1, durations + 1)[:, None]
    density = np.zeros((durations, steps))
    for first, last in segments:
        density += np.maximum(1 - np.abs(start - first), 0) * np.maximum(1 - np.abs(start + length - last), 0)
    return np.minimum(density, 1)


def window_labels(actions: Actions, steps: int, durations: int) -> Arrays:
    """`actions` are measured in steps from the window's start. Maps are [duration, start]."""
    is_near = (actions.segments[:, 1] > -2) & (actions.segments[:, 0] < steps + 2)
    segments, classes = actions.segments[is_near], actions.classes[is_near]
    start, length = np.meshgrid(np.arange(steps), np.arange(1, durations + 1))
    cells = np.stack([start, start + length], axis=-1).reshape(-1, 2).astype(np.float64)
    iou = best_iou(cells, segments).reshape(durations, steps)
    starts, ends = (_boundary_labels(edges, steps) for edges in segments.T)

    step_classes, centres = np.full(steps, NO_CLASS), np.arange(steps) + 0.5
    for index in np.argsort(segments[:, 0] - segments[:, 1]):  # where actions overlap, the shorter one names the step
        step_classes[(segments[index, 0] - 0.5 < centres) & (centres < segments[index, 1] + 0.5)] = classes[index]

    # An ambiguous segment may hold an action or none, so what lies on it is taught as neither.
    doubtful = actions.ambiguous[(actions.ambiguous[:, 1] > -2) & (actions.ambiguous[:, 0] < steps + 2)]
    is_doubtful_step = ((doubtful[:, :1] - 1.5 < centres) & (centres < doubtful[:, 1:] + 1.5)).any(axis=0)
    is_doubtful_cell = best_iou(cells, doubtful).reshape(durations, steps) > iou
    return {
        "start": starts.astype(np.float32),
        "end": ends.astype(np.float32),
        "iou": iou.astype(np.float32),
        "credit": recall_credit(iou).astype(np.float32),
        "density": _density_labels(segments, steps, durations).astype(np.float32),
        "classes": step_classes,
        "counted_steps": ~is_doubtful_step | (np.maximum(starts, ends) > 0.5),
        "counted_cells": valid_cells(steps, durations).T & ~is_doubtful_cell,
    }
