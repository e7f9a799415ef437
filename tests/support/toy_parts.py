"""The least that a backbone and a head must be."""

import numpy as np
import torch.nn.functional as F
from torch import nn

from abn_core.config import HeadSettings
from abn_core.model.heads import Head
from abn_core.proposals.candidates import Candidates


class ToyBackbone(nn.Module):
    """How much of each cell is bright."""

    def __init__(self, extractor):
        super().__init__()

    def forward(self, frames):
        pixels = frames[:, -1].permute(0, 3, 1, 2) / 255
        return {"feature_map": 10 * F.avg_pool2d(F.relu(pixels - 0.6), 8)}


class ToySettings(HeadSettings):
    bar: float


class _Actionness(nn.Linear):
    def logits(self, features, time_scale=None):
        return {"inside": super().forward(features)[..., 0]}

    def forward(self, features, time_scale=None):
        return {"inside": self.logits(features)["inside"].sigmoid()}


class ToyHead(Head):
    """Scores each step, and proposes the runs of steps above a bar."""

    settings_class = ToySettings

    def output_shapes(self):
        return {"inside": (self.network.boundary.window_steps,)}

    def build(self, layout):
        return _Actionness(layout.width, 1)

    def targets(self, actions):
        centres = np.arange(self.network.boundary.window_steps) + 0.5
        inside = (actions.segments[:, :1] < centres) & (centres < actions.segments[:, 1:])
        return {"inside": inside.any(axis=0).astype(np.float32)}

    def losses(self, logits, targets):
        return {"inside": F.binary_cross_entropy_with_logits(logits["inside"], targets["inside"])}

    def candidates(self, maps, window, duration_seconds):
        cells = np.flatnonzero(
            np.diff(maps["inside"] > self.network.boundary.bar, prepend=False, append=False)
        ).reshape(-1, 2)
        segments, _, is_owned = window.place(cells, duration_seconds)
        scores = np.array([maps["inside"][first:last].mean() for first, last in cells], float)
        return Candidates.of_cells(cells, segments, scores, window.steps, None).take(is_owned)

    def boundary_curves(self, maps):
        return maps["inside"], maps["inside"]
