"""The detection head's loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abn_core.model.heads.detection.settings import DISTANCE_BINS

_BINS_WEIGHT, _PRESENCE_WEIGHT, _BOUNDARY_WEIGHT = 0.15, 0.5, 0.25
_MIN_TAUGHT_PER_WINDOW = 2  # a batch with next to no action must not have its background weigh more


def _overlap(predicted: Tensor, wanted: Tensor) -> Tensor:
    """The tIoU of segments that are given as distances from one anchor, [..., 2]."""
    return torch.minimum(predicted, wanted).sum(dim=-1) / torch.maximum(predicted, wanted).sum(dim=-1).clamp(min=1e-6)


def _focal_loss(logits: Tensor, wanted: Tensor, is_counted: Tensor) -> Tensor:
    """Summed. The quality focal loss of Li et al.: what is nearly right already weighs little."""
    logits = logits.float()
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return (errors * (logits.sigmoid() - wanted) ** 2 * is_counted[..., None]).sum()


def _bins_loss(logits: Tensor, strides_away: Tensor) -> Tensor:
    """Summed. Each distance is shared between the two bins around it."""
    bins = torch.arange(DISTANCE_BINS, device=logits.device)
    shares = (1 - (strides_away.clamp(max=DISTANCE_BINS - 1)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * logits.log_softmax(dim=-1)).sum()


def _step_loss(logits: Tensor, wanted: Tensor, is_counted: Tensor) -> Tensor:
    """For each positive step, so that rare and common actions give it the same weight."""
    weights = is_counted[..., None].float()
    total = F.binary_cross_entropy_with_logits(logits.float(), wanted, weights, reduction="sum")
    return total / wanted.sum().clamp(min=_MIN_TAUGHT_PER_WINDOW * len(wanted))


def detection_losses(logits: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
    is_taught = targets["distances"][..., 0] > 0  # [batch, anchor]
    count = is_taught.sum().clamp(min=_MIN_TAUGHT_PER_WINDOW * len(is_taught))
    overlap = _overlap(logits["distances"], targets["distances"])
    # A score is taught the overlap that its own segment reaches, so the best-placed copy of an action ranks first.
    wanted_scores = targets["classes"] * overlap.detach()[..., None]
    strides_away = (targets["distances"] / targets["strides"][..., None])[is_taught]
    curves, wanted_curves = (torch.stack([each["start"], each["end"]], dim=2) for each in (logits, targets))
    return {
        "class": 2 * _focal_loss(logits["class_scores"], wanted_scores, targets["counted_anchors"]) / count,
        "overlap": (1 - overlap[is_taught]).sum() / count,
        "bins": _BINS_WEIGHT * _bins_loss(logits["distance_bins"][is_taught], strides_away) / count,
        "presence": _PRESENCE_WEIGHT * _step_loss(logits["presence"], targets["presence"], targets["counted_steps"]),
        "boundaries": _BOUNDARY_WEIGHT * _step_loss(curves, wanted_curves, targets["counted_steps"]),
    }
