"""What a window should predict, and the loss for missing it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from abn_core.config import NetworkConfig
from abn_core.model.heads.boundary.matching import valid_cells
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.stages import Arrays

_REGRESSION_WEIGHT, _DENSITY_WEIGHT = 10.0, 0.3
_FULL_WEIGHT_STEPS = 8
NO_CLASS = -100


def _boundary_labels(boundaries: np.ndarray, steps: int) -> np.ndarray:
    """The largest share of each step's anchor [i - 0.5, i + 1.5] that lies within 1.5 steps of a boundary."""
    at = np.arange(steps)[:, None]
    overlap = np.minimum(at + 1.5, boundaries + 1.5) - np.maximum(at - 0.5, boundaries - 1.5)
    return (overlap / 2).max(axis=1, initial=0)


def _density_labels(segments: np.ndarray, steps: int, durations: int) -> np.ndarray:
    """[duration, start]: each segment's unit of mass, shared among the four cells around it."""
    start, length = np.arange(steps), np.arange(1, durations + 1)[:, None]
    near_start = np.maximum(1 - np.abs(start - segments[:, 0, None, None]), 0)
    near_end = np.maximum(1 - np.abs(start + length - segments[:, 1, None, None]), 0)
    return np.minimum((near_start * near_end).sum(axis=0), 1)


def window_labels(segments_steps: np.ndarray, classes: np.ndarray, steps: int, durations: int) -> Arrays:
    """`segments_steps` are measured in steps from the window's start, and may reach outside it."""
    is_near = (segments_steps[:, 1] > -2) & (segments_steps[:, 0] < steps + 2)
    segments, classes = segments_steps[is_near], classes[is_near]
    start, length = np.meshgrid(np.arange(steps), np.arange(1, durations + 1))
    cells = np.stack([start, start + length], axis=-1).reshape(-1, 2).astype(np.float64)
    iou = temporal_iou(segments, cells).max(axis=0, initial=0).reshape(durations, steps)
    step_classes, centres = np.full(steps, NO_CLASS), np.arange(steps) + 0.5
    for index in np.argsort(segments[:, 0] - segments[:, 1]):  # where actions overlap, the shorter one names the step
        step_classes[(segments[index, 0] - 0.5 < centres) & (centres < segments[index, 1] + 0.5)] = classes[index]
    return {
        "start": _boundary_labels(segments[:, 0], steps).astype(np.float32),
        "end": _boundary_labels(segments[:, 1], steps).astype(np.float32),
        "iou": iou.astype(np.float32),
        "credit": recall_credit(iou).astype(np.float32),
        "density": _density_labels(segments, steps, durations).astype(np.float32),
        "classes": step_classes,
    }


def _balanced_cross_entropy(logits: Tensor, is_positive: Tensor, is_counted: Tensor) -> Tensor:
    """Positives and negatives weigh half each. A batch that lacks either is ordinary."""
    positive, negative = (is_positive & is_counted).float(), (~is_positive & is_counted).float()
    weights = positive / positive.sum().clamp(min=1) + negative / negative.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(logits, positive, weights, reduction="sum") / 2


def _regression_loss(predicted: Tensor, iou: Tensor) -> Tensor:
    """High, middle and low overlaps weigh the same. Weights do this exactly, where BMN draws a sample."""
    bands = [(iou > low) & (iou <= high) for low, high in ((0.7, 2.0), (0.3, 0.7), (0.0, 0.3))]
    wanted = bands[0].sum().clamp(min=1)
    weights = sum(band * (wanted / band.sum().clamp(min=1)).clamp(max=1) for band in bands)
    assert isinstance(weights, Tensor)
    return (weights * (predicted - iou) ** 2).sum() / weights.sum().clamp(min=1) / 2


def _expected_recall_loss(logits: Tensor, credit: Tensor, valid: Tensor) -> Tensor:
    """Unbalanced on purpose: the map then estimates the share of tIoU thresholds from 0.5 up that a cell passes."""
    return F.binary_cross_entropy_with_logits(logits, credit, valid.float(), reduction="sum") / (
        len(credit) * valid.sum()
    )


def _density_loss(logits: Tensor, density: Tensor, valid: Tensor) -> Tensor:
    """The map then estimates the chance that a cell is an action. Short cells are mostly a finer level's job."""
    lengths = torch.arange(1, len(valid) + 1, device=valid.device)[:, None]
    weights = valid * (lengths / _FULL_WEIGHT_STEPS).clamp(max=1)
    return F.binary_cross_entropy_with_logits(logits, density, weights, reduction="sum") / len(density)


def losses(logits: dict[str, Tensor], labels: dict[str, Tensor], network: NetworkConfig) -> dict[str, Tensor]:
    """The terms of the loss, already weighted."""
    iou, confidence = labels["iou"], logits["confidence"].float()
    valid = torch.from_numpy(valid_cells(iou.shape[2], iou.shape[1]).T).to(iou.device)
    everywhere = torch.ones_like(labels["start"], dtype=torch.bool)
    terms = {
        name: _balanced_cross_entropy(logits[name].float(), labels[name] > 0.5, everywhere) for name in ("start", "end")
    }
    if network.decoding.suppression == "coverage":
        terms["density"] = _DENSITY_WEIGHT * _density_loss(confidence[:, 1], labels["density"], valid)
    else:
        terms["overlap"] = _balanced_cross_entropy(confidence[:, 1], iou > 0.9, valid.expand_as(iou))
    if network.boundary.kind == "context":
        terms["regression"] = _REGRESSION_WEIGHT * _expected_recall_loss(confidence[:, 0], labels["credit"], valid)
    else:
        terms["regression"] = _REGRESSION_WEIGHT * _regression_loss(confidence[:, 0].sigmoid(), iou * valid)
    if "class_logits" in logits:
        named = (labels["classes"] != NO_CLASS).sum().clamp(min=1)
        total = F.cross_entropy(logits["class_logits"].float().transpose(1, 2), labels["classes"], reduction="sum")
        terms["class"] = total / named / 2
    return terms
