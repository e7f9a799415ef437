"""The boundary network: a window of snippet features to start and end curves and a confidence map."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.errors import AbnError
from abn_core.model.heads.boundary.matching import FactoredMatching
from abn_core.model.heads.boundary.similarity import CELL_CUES, STEP_CUES, SimilarityCues

if TYPE_CHECKING:  # benchmarks/gpu_check.py runs this module without pydantic
    from abn_core.config import BoundaryConfig

_DILATIONS = (1, 2, 4, 8, 1)
_STEP_SECONDS_RANGE, _VIDEO_SECONDS_RANGE = (0.02, 4.0), (1.0, 90.0)  # beyond these, all look alike


@dataclass(frozen=True)
class FeatureLayout:
    """Which channels of a snippet feature the convolutions read, and which are compared over time."""

    width: int
    content: slice
    compared: tuple[slice, ...]
    log_motion: slice | None = None


@dataclass(frozen=True)
class _Temporal:
    hidden: Tensor  # [batch, width, step]
    boundary_logits: Tensor  # [batch, start or end, step]
    matched: Tensor  # [batch, width, step]
    cell_bias: Tensor | None = None  # [batch, start, duration, width]


def _conv_relu(inputs: int, outputs: int, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv1d(inputs, outputs, 3, padding=1, groups=groups), nn.ReLU()]


class _ReleasedTrunk(nn.Module):
    """As in the authors' programs and mmaction2's BMN."""

    def __init__(self, config: "BoundaryConfig", layout: FeatureLayout) -> None:
        super().__init__()
        if layout.width % 4:
            raise AbnError(f"The released boundary network needs a width divisible by 4, not {layout.width}.")
        self.matched_width = width = config.temporal_width
        self.base = nn.Sequential(*_conv_relu(layout.width, width, 4), *_conv_relu(width, width, 4))
        self.start = nn.Sequential(*_conv_relu(width, width, 4), nn.Conv1d(width, 1, 1))
        self.end = nn.Sequential(*_conv_relu(width, width, 4), nn.Conv1d(width, 1, 1))
        self.proposal = nn.Sequential(*_conv_relu(width, width))

    def forward(self, features: Tensor, _: Tensor | None) -> _Temporal:
        hidden = self.base(features.transpose(1, 2))
        return _Temporal(hidden, torch.cat([self.start(hidden), self.end(hidden)], dim=1), self.proposal(hidden))


class _PaperTrunk(nn.Module):
    """Table I of the ABN paper."""

    def __init__(self, config: "BoundaryConfig", layout: FeatureLayout) -> None:
        super().__init__()
        width, self.matched_width = config.temporal_width, config.temporal_width // 2
        self.base = nn.Sequential(*_conv_relu(layout.width, width), *_conv_relu(width, self.matched_width))
        self.widen = nn.Sequential(*_conv_relu(self.matched_width, width))
        self.boundaries = nn.Conv1d(width, 2, 3, padding=1)

    def forward(self, features: Tensor, _: Tensor | None) -> _Temporal:
        matched = self.base(features.transpose(1, 2))
        hidden = self.widen(matched)
        return _Temporal(hidden, self.boundaries(hidden), matched)


class _ContextTrunk(nn.Module):
    """For small data sets: it also sees self-similarity, the time scale, and the whole window."""

    def __init__(self, config: "BoundaryConfig", layout: FeatureLayout) -> None:
        super().__init__()
        self.layout, self.config = layout, config
        self.matched_width = width = config.temporal_width
        content_width, compared = layout.content.stop - layout.content.start, len(layout.compared)
        self.cues = SimilarityCues(config.window_steps, config.max_duration_steps)
        self.dropout = nn.Dropout(config.dropout)
        motion_width = layout.log_motion.stop - layout.log_motion.start if layout.log_motion else 0
        self.embed = nn.Conv1d(2 * content_width + motion_width + STEP_CUES * compared + 3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width),
                nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation),
                nn.ReLU(),
                nn.Dropout(config.dropout),
                nn.Conv1d(width, width, 3, padding=1),
            )
            for dilation in _DILATIONS
        )
        self.summary = nn.Linear(2 * width, width)
        self.boundaries = nn.Sequential(*_conv_relu(width, width), nn.Conv1d(width, 2, 3, padding=1))
        self.cell_cues = nn.Linear(CELL_CUES * compared, config.matching_width, bias=False)
        self.cell_lengths = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, config.matching_width))

    def forward(self, features: Tensor, time_scale: Tensor) -> _Temporal:
        steps, device = self.config.window_steps, features.device
        with torch.autocast(device.type, enabled=False):
            cues = [self.cues(features[..., part].float().detach()) for part in self.layout.compared]
        content = self.dropout(features[..., self.layout.content])
        scale = time_scale[:, None, :1].clamp(*_STEP_SECONDS_RANGE).log() + 1.5
        extent = time_scale[:, None, 1:].clamp(*_VIDEO_SECONDS_RANGE).log() - 2.5
        place = torch.arange(steps, device=device, dtype=torch.float32)[:, None] * (2 / steps) - 1
        inputs = [content, content - content.mean(dim=1, keepdim=True), *(step for step, _ in cues)]
        if self.layout.log_motion:  # as a share of the window's strongest, where a burst stands out
            motion = features[..., self.layout.log_motion]
            inputs.append(4 * torch.exp(motion - motion.amax(dim=1, keepdim=True)) - 2)
        hidden = self.embed(
            torch.cat([*inputs, scale + 0 * place, extent + 0 * place, place + 0 * scale], dim=2).transpose(1, 2)
        )
        for index, block in enumerate(self.blocks):
            hidden = hidden + block(hidden)
            if index == 1:
                hidden = hidden + self.summary(torch.cat([hidden.mean(dim=2), hidden.amax(dim=2)], dim=1))[..., None]
        lengths = (torch.arange(self.config.max_duration_steps, device=device, dtype=torch.float32) + 1).log()[:, None]
        length_bias = self.cell_lengths(
            torch.cat([lengths + scale - 2.5, lengths + 0 * scale - 2.5, extent + 0 * lengths], dim=2)
        )
        cell_bias = self.cell_cues(torch.cat([cell for _, cell in cues], dim=3)) + length_bias[:, None]
        return _Temporal(hidden, self.boundaries(hidden), hidden, cell_bias)


_TRUNKS: dict[str, type[_ReleasedTrunk | _PaperTrunk | _ContextTrunk]] = {
    "released": _ReleasedTrunk,
    "paper": _PaperTrunk,
    "context": _ContextTrunk,
}


class BoundaryNetwork(nn.Module):
    def __init__(self, config: "BoundaryConfig", layout: FeatureLayout, classes: int = 0) -> None:
        super().__init__()
        self.trunk = _TRUNKS[config.kind](config, layout)
        self.matching = FactoredMatching(
            self.trunk.matched_width, config.matching_width, config.window_steps, config.max_duration_steps, config.bins
        )
        self.reduce = nn.Linear(config.matching_width, config.map_width)
        # These run on [start, duration], the order that matching produces, so kernels are BMN's transposed.
        self.map_convs = nn.ModuleList(
            nn.Conv2d(config.map_width, config.map_width, 3, padding=1)
            for _ in range(2 if config.kind == "released" else 1)
        )
        self.confidence = nn.Conv2d(config.map_width, 2, 1)
        self.classifier = nn.Conv1d(config.temporal_width, classes, 1) if classes else None

    def logits(self, features: Tensor, time_scale: Tensor | None = None) -> dict[str, Tensor]:
        """`confidence` is [batch, regression or classification, duration, start]."""
        temporal = self.trunk(features, time_scale)
        cells = self.matching(temporal.matched.transpose(1, 2))
        cells = cells if temporal.cell_bias is None else cells + temporal.cell_bias
        maps = F.relu(self.reduce(F.relu(cells))).permute(0, 3, 1, 2)
        for conv in self.map_convs:
            maps = F.relu(conv(maps))
        outputs = {
            "start": temporal.boundary_logits[:, 0],
            "end": temporal.boundary_logits[:, 1],
            "confidence": self.confidence(maps).transpose(2, 3),
        }
        if self.classifier is not None:
            outputs["class_logits"] = self.classifier(temporal.hidden).transpose(1, 2)
        return outputs

    def forward(self, features: Tensor, time_scale: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.logits(features, time_scale)
        return {name: value if name == "class_logits" else value.sigmoid() for name, value in logits.items()}
