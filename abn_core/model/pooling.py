"""From a feature map and candidate boxes to the environment and agent features."""

import torch
from torch import Tensor

from abn_core.config import DetectorConfig
from abn_core.model.tensors import constant, take_rows

ROI_BINS = 7
_SAMPLES_PER_BIN = 2
_GROWTH_X, _GROWTH_Y = 0.2, 0.1


def select_agents(boxes: Tensor, scores: Tensor, config: DetectorConfig) -> tuple[Tensor, Tensor]:
    """The largest confident boxes, largest first. An empty slot has a zero box and a zero score."""
    size = boxes[..., 2:] - boxes[..., :2]
    confident = (scores > config.min_score).float()
    priority = (size[..., 0] * size[..., 1] + 1) * confident  # [N, candidates]
    order = priority.topk(config.max_agents, dim=1).indices
    return take_rows(boxes * confident[..., None], order), (scores * confident).gather(1, order)


def grown(boxes: Tensor) -> Tensor:
    margin = (boxes[..., 2:] - boxes[..., :2]) * constant((_GROWTH_X, _GROWTH_Y), boxes.device)
    return torch.cat([boxes[..., :2] - margin, boxes[..., 2:] + margin], dim=-1).clamp(0, 1)


def _bin_weights(low: Tensor, high: Tensor, cells: int) -> Tensor:
    """Bilinear weights [..., bins, cells] of aligned RoIAlign along one axis."""
    points = ROI_BINS * _SAMPLES_PER_BIN
    shares = (torch.arange(points, device=low.device, dtype=torch.float32) + 0.5) / points
    shares = shares.view(ROI_BINS, _SAMPLES_PER_BIN, 1)
    low, high = low[..., None, None, None], high[..., None, None, None]
    positions = ((low + (high - low) * shares) * cells - 0.5).clamp(0, cells - 1)
    centres = torch.arange(cells, device=low.device, dtype=torch.float32)
    return torch.relu(1 - (positions - centres).abs()).mean(dim=3)


def roi_align(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """[N, C, S, S] and [N, A, 4] in 0..1 to [N, A, bins², C], as a matrix product that needs no TensorRT plugin."""
    channels, cells, slots = int(feature_map.shape[1]), int(feature_map.shape[2]), int(boxes.shape[1])
    across = _bin_weights(boxes[..., 0], boxes[..., 2], cells)  # [N, A, bins, cells]
    down = _bin_weights(boxes[..., 1], boxes[..., 3], cells)
    weights = down[:, :, :, None, :, None] * across[:, :, None, :, None, :]  # [N, A, bins, bins, cells, cells]
    weights = weights.reshape(-1, slots * ROI_BINS**2, cells**2)
    rows = feature_map.flatten(2).transpose(1, 2)  # [N, cells², C]
    return (weights @ rows).reshape(-1, slots, ROI_BINS**2, channels)


def pool_agents(feature_map: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
    return roi_align(feature_map, grown(boxes)).amax(dim=2) * (scores > 0).float()[..., None]
