"""The boundary network's loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abn_core.model.heads import NO_CLASS

_REGRESSION_WEIGHT, _DENSITY_WEIGHT = 10.0, 0.3
_FULL_WEIGHT_STEPS = 8


def _balanced_cross_entropy(logits: Tensor, is_positive: Tensor, is_counted: Tensor) -> Tensor:
    """Positives and negatives weigh half each. A batch that lacks either is ordinary."""
    positive = (is_positive & is_counted).float()
    negative = (~is_positive & is_counted).float()
    weights = positive / positive.sum().clamp(min=1) + negative / negative.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(logits.float(), positive, weights, reduction="sum") / 2


def _overlap_loss(logits: Tensor, iou: Tensor) -> Tensor:
    """High, middle and low overlaps weigh the same. Weights do this exactly, where BMN draws a sample."""
    bands = [(iou > low) & (iou <= high) for low, high in ((0.7, 2.0), (0.3, 0.7), (0.0, 0.3))]
    wanted = bands[0].sum().clamp(min=1)
    weights = torch.zeros_like(iou)
    for band in bands:
        kept_share = (wanted / band.sum().clamp(min=1)).clamp(max=1)
        weights += band * kept_share
    squared_error = (logits.sigmoid() - iou) ** 2
    return (weights * squared_error).sum() / weights.sum().clamp(min=1) / 2


def _expected_recall_loss(logits: Tensor, credit: Tensor, is_counted: Tensor) -> Tensor:
    """Unbalanced on purpose: the map then estimates the share of tIoU thresholds from 0.5 up that a cell passes."""
    total = F.binary_cross_entropy_with_logits(logits, credit, is_counted.float(), reduction="sum")
    return total / is_counted.sum().clamp(min=1)


def _density_loss(logits: Tensor, density: Tensor, is_counted: Tensor) -> Tensor:
    """The map then estimates the chance that a cell is an action. Short cells are mostly a finer level's job."""
    lengths = torch.arange(1, density.shape[1] + 1, device=density.device)[:, None]  # [duration, 1]
    weights = is_counted * (lengths / _FULL_WEIGHT_STEPS).clamp(max=1)
    return F.binary_cross_entropy_with_logits(logits, density, weights, reduction="sum") / len(density)


def _class_loss(logits: Tensor, classes: Tensor) -> Tensor:
    total = F.cross_entropy(logits.float().transpose(1, 2), classes, ignore_index=NO_CLASS, reduction="sum")
    return total / (classes != NO_CLASS).sum().clamp(min=1) / 2


def boundary_losses(
    logits: dict[str, Tensor], labels: dict[str, Tensor], learns_density: bool, learns_recall: bool
) -> dict[str, Tensor]:
    first_map, second_map = logits["confidence"].float().unbind(dim=1)  # [batch, duration, start]
    iou, cells = labels["iou"], labels["counted_cells"]
    terms = {
        name: _balanced_cross_entropy(logits[name], labels[name] > 0.5, labels["counted_steps"])
        for name in ("start", "end")
    }
    if learns_density:
        terms["density"] = _DENSITY_WEIGHT * _density_loss(second_map, labels["density"], cells)
    else:
        terms["overlap"] = _balanced_cross_entropy(second_map, iou > 0.9, cells)
    if learns_recall:
        terms["regression"] = _REGRESSION_WEIGHT * _expected_recall_loss(first_map, labels["credit"], cells)
    else:
        terms["regression"] = _REGRESSION_WEIGHT * _overlap_loss(first_map, iou * cells)
    if "class_logits" in logits:
        terms["class"] = _class_loss(logits["class_logits"], labels["classes"])
    return terms
