"""The boundary network and Soft-NMS as the released programs compute them: the baseline, and a test's reference."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from abn_core.config import Decoding
from abn_core.model.heads.boundary.matching import POINTS_PER_BIN
from abn_core.model.heads.boundary.settings import BoundaryConfig


def _sample_mask(steps: int, durations: int, bins: int) -> Tensor:
    mask, points = np.zeros((steps, bins, durations, steps), np.float32), bins * POINTS_PER_BIN
    for duration in range(durations):
        for start in range(steps - duration):
            low, high = start - (duration + 1) / 2, start + duration + (duration + 1) / 2
            at = low + (high - low) / (points - 1) * np.arange(points)
            fraction, whole = np.modf(at)
            for taps, weights in ((whole, 1 - fraction), (np.ceil(at), fraction)):
                inside = np.flatnonzero((taps >= 0) & (taps < steps))
                np.add.at(
                    mask[:, :, duration, start],
                    (taps[inside].astype(int), inside // POINTS_PER_BIN),
                    weights[inside] / POINTS_PER_BIN,
                )
    return torch.from_numpy(mask).flatten(1)


class DenseBoundary(nn.Module):
    """Its state_dict has the keys of mmaction2's BMN."""

    sample_mask: Tensor

    def __init__(self, feature_width: int, config: BoundaryConfig) -> None:
        super().__init__()
        self.config, width, cells = config, config.temporal_width, config.map_width

        def temporal(inputs: int, groups: int = 4) -> tuple[nn.Module, nn.Module]:
            return nn.Conv1d(inputs, width, 3, padding=1, groups=groups), nn.ReLU(inplace=True)

        def spatial(inputs: int, kernel: int) -> tuple[nn.Module, nn.Module]:
            return nn.Conv2d(inputs, cells, kernel, padding=kernel // 2), nn.ReLU(inplace=True)

        self.x_1d_b = nn.Sequential(*temporal(feature_width), *temporal(width))
        self.x_1d_s = nn.Sequential(*temporal(width), nn.Conv1d(width, 1, 1))
        self.x_1d_e = nn.Sequential(*temporal(width), nn.Conv1d(width, 1, 1))
        self.x_1d_p = nn.Sequential(*temporal(width, groups=1))
        self.x_3d_p = nn.Sequential(nn.Conv3d(width, config.matching_width, (config.bins, 1, 1)), nn.ReLU(inplace=True))
        self.x_2d_p = nn.Sequential(
            *spatial(config.matching_width, 1), *spatial(cells, 3), *spatial(cells, 3), nn.Conv2d(cells, 2, 1)
        )
        self.register_buffer("sample_mask", _sample_mask(config.window_steps, config.max_duration_steps, config.bins))

    def logits(self, features: Tensor) -> dict[str, Tensor]:
        hidden, config = self.x_1d_b(features.transpose(1, 2)), self.config
        sampled = (self.x_1d_p(hidden) @ self.sample_mask).unflatten(2, (config.bins, config.max_duration_steps, -1))
        confidence = self.x_2d_p(self.x_3d_p(sampled).squeeze(2))
        return {"start": self.x_1d_s(hidden)[:, 0], "end": self.x_1d_e(hidden)[:, 0], "confidence": confidence}

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {name: value.sigmoid() for name, value in self.logits(features).items()}


def looped_soft_nms(candidates: list[list[float]], decoding: Decoding, top_k: int) -> list[list[float]]:
    """On rows of start, end, score and relative length."""
    left, kept = [list(row) for row in candidates], list[list[float]]()
    while left and len(kept) < top_k:
        kept.append(best := left.pop(max(range(len(left)), key=lambda index: left[index][2])))
        for row in left:
            overlap = max(0, min(row[1], best[1]) - max(row[0], best[0]))
            iou = overlap / (row[1] - row[0] + best[1] - best[0] - overlap)
            if iou > decoding.low_iou + (decoding.high_iou - decoding.low_iou) * best[3]:
                row[2] *= math.exp(-(iou**2) / decoding.alpha)
    return kept
