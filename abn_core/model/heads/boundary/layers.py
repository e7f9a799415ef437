"""The boundary network: a window of snippet features to start and end curves and a confidence map."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.errors import AbnError
from abn_core.model.heads import FeatureLayout
from abn_core.model.heads.boundary.matching import FactoredMatching
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.model.heads.boundary.similarity import CELL_CUES, STEP_CUES, SimilarityCues

_DILATIONS = (1, 2, 4, 8, 1)
_STEP_SECONDS_RANGE, _VIDEO_SECONDS_RANGE = (0.02, 4.0), (1.0, 90.0)  # beyond these, all look alike


@dataclass(frozen=True)
class _Temporal:
    hidden: Tensor  # [batch, width, step]
    boundary_logits: Tensor  # [batch, start or end, step]
    matched: Tensor  # [batch, width, step]
    cell_bias: Tensor | None = None  # [batch, start, duration, width]


def _conv_relu(inputs: int, outputs: int, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv1d(inputs, outputs, 3, padding=1, groups=groups), nn.ReLU()]


class ReleasedTrunk(nn.Module):
    """As in the authors' programs and mmaction2's BMN."""

    map_layers = 2

    def __init__(self, config: BoundaryConfig, layout: FeatureLayout) -> None:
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


class PaperTrunk(nn.Module):
    """Table I of the ABN paper."""

    map_layers = 1

    def __init__(self, config: BoundaryConfig, layout: FeatureLayout) -> None:
        super().__init__()
        width, self.matched_width = config.temporal_width, config.temporal_width // 2
        self.base = nn.Sequential(*_conv_relu(layout.width, width), *_conv_relu(width, self.matched_width))
        self.widen = nn.Sequential(*_conv_relu(self.matched_width, width))
        self.boundaries = nn.Conv1d(width, 2, 3, padding=1)

    def forward(self, features: Tensor, _: Tensor | None) -> _Temporal:
        matched = self.base(features.transpose(1, 2))
        hidden = self.widen(matched)
        return _Temporal(hidden, self.boundaries(hidden), matched)


class ContextTrunk(nn.Module):
    """For small data sets: it also sees self-similarity, the time scale, and the whole window."""

    map_layers = 1

    def __init__(self, config: BoundaryConfig, layout: FeatureLayout) -> None:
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

    def _step_inputs(self, features: Tensor, step_cues: list[Tensor], scale: Tensor, extent: Tensor) -> Tensor:
        steps = self.config.window_steps
        content = self.dropout(features[..., self.layout.content])  # [batch, step, content]
        inputs = [content, content - content.mean(dim=1, keepdim=True), *step_cues]
        if self.layout.log_motion:  # as a share of the window's strongest, where a burst stands out
            motion = features[..., self.layout.log_motion]
            inputs.append(4 * torch.exp(motion - motion.amax(dim=1, keepdim=True)) - 2)
        place = torch.arange(steps, device=features.device, dtype=torch.float32) * (2 / steps) - 1
        scale, extent = scale.expand(-1, steps, -1), extent.expand(-1, steps, -1)
        return torch.cat([*inputs, scale, extent, place[:, None].expand_as(scale)], dim=2)  # [batch, step, inputs]

    def _length_bias(self, scale: Tensor, extent: Tensor) -> Tensor:
        durations = self.config.max_duration_steps
        log_steps = torch.arange(1, durations + 1, device=scale.device, dtype=torch.float32).log()[:, None] - 2.5
        log_seconds = log_steps + scale  # [batch, duration, 1]
        lengths = [log_seconds, log_steps.expand_as(log_seconds), extent.expand(-1, durations, -1)]
        return self.cell_lengths(torch.cat(lengths, dim=2))  # [batch, duration, width]

    def forward(self, features: Tensor, time_scale: Tensor) -> _Temporal:
        with torch.autocast(features.device.type, enabled=False):
            cues = [self.cues(features[..., part].float().detach()) for part in self.layout.compared]
        scale = time_scale[:, None, :1].clamp(*_STEP_SECONDS_RANGE).log() + 1.5  # [batch, 1, 1]
        extent = time_scale[:, None, 1:].clamp(*_VIDEO_SECONDS_RANGE).log() - 2.5
        inputs = self._step_inputs(features, [step for step, _ in cues], scale, extent)
        hidden = self.embed(inputs.transpose(1, 2))  # [batch, width, step]
        for index, block in enumerate(self.blocks):
            hidden = hidden + block(hidden)
            if index == 1:
                whole_window = torch.cat([hidden.mean(dim=2), hidden.amax(dim=2)], dim=1)
                hidden = hidden + self.summary(whole_window)[..., None]
        cell_cues = torch.cat([cell for _, cell in cues], dim=3)  # [batch, start, duration, cues]
        cell_bias = self.cell_cues(cell_cues) + self._length_bias(scale, extent)[:, None]
        return _Temporal(hidden, self.boundaries(hidden), hidden, cell_bias)


class BoundaryNetwork(nn.Module):
    def __init__(self, trunk: ReleasedTrunk | PaperTrunk | ContextTrunk, config: BoundaryConfig, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.matching = FactoredMatching(
            self.trunk.matched_width, config.matching_width, config.window_steps, config.max_duration_steps, config.bins
        )
        self.reduce = nn.Linear(config.matching_width, config.map_width)
        # These run on [start, duration], the order that matching produces, so kernels are BMN's transposed.
        self.map_convs = nn.ModuleList(
            nn.Conv2d(config.map_width, config.map_width, 3, padding=1) for _ in range(trunk.map_layers)
        )
        self.confidence = nn.Conv2d(config.map_width, 2, 1)
        self.classifier = nn.Conv1d(config.temporal_width, classes, 1) if classes else None

    def logits(self, features: Tensor, time_scale: Tensor | None = None) -> dict[str, Tensor]:
        """`confidence` is [batch, regression or classification, duration, start]."""
        temporal = self.trunk(features, time_scale)
        cells = self.matching(temporal.matched.transpose(1, 2))  # [batch, start, duration, width]
        if temporal.cell_bias is not None:
            cells = cells + temporal.cell_bias
        cells = F.relu(self.reduce(F.relu(cells)))
        maps = cells.permute(0, 3, 1, 2)  # [batch, width, start, duration]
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
