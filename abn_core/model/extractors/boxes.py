"""Overlap and suppression of boxes, with static shapes. Boxes are [..., 4] corners."""

import torch
from torch import Tensor

from abn_core.model.tensors import take_rows

_NMS_ROUNDS = 8


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_area(first: Tensor, second: Tensor) -> Tensor:
    low = torch.maximum(first[..., :2], second[..., :2])
    high = torch.minimum(first[..., 2:], second[..., 2:])
    sides = (high - low).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def best_after_nms(boxes: Tensor, scores: Tensor, ranked: int, iou_limit: float) -> tuple[Tensor, Tensor]:
    """The `ranked` best boxes, with zero scores for the suppressed. Each round settles one more link of a chain."""
    scores, order = scores.topk(min(ranked, int(scores.shape[1])), dim=1)
    boxes = take_rows(boxes, order)  # [N, ranked, 4]
    area = box_area(boxes)
    overlap = shared_area(boxes[:, :, None], boxes[:, None])  # [N, ranked, ranked]
    union = area[:, :, None] + area[:, None] - overlap
    rank = torch.arange(int(scores.shape[1]), device=boxes.device)
    beats = (overlap > iou_limit * union).float() * (rank[:, None] < rank).float()
    kept = alive = (area > 1e-4).float()[:, None]
    for _ in range(_NMS_ROUNDS):
        kept = alive * (1 - (kept @ beats).clamp(max=1))
    return boxes, scores * kept[:, 0]
