"""A temporal pyramid that gives class scores and two distances at every anchor.

Nothing here sees the video's length or a step's place in it. Tensors are [batch, step, width] throughout, and a
convolution is one matrix product over each step and its neighbours, which small widths run fastest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.model.heads import FeatureLayout
from abn_core.model.heads.detection.settings import DISTANCE_BINS, DetectionConfig, anchors, level_strides

_CUE_REACH_STEPS = (1, 2, 4, 8, 16)
_SURROUNDING_STEPS = 12  # on each side
_WHITENING_FLOOR = 0.01  # of a standardised channel's variance; finer differences are noise
_FIRST_LOGIT = -4.0  # few anchors hold an action


class _Neighbours(nn.Linear):
    """A convolution over three steps."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(3 * inputs, outputs)

    def forward(self, steps: Tensor) -> Tensor:
        padded = F.pad(steps, (0, 0, 1, 1))
        return super().forward(torch.cat([padded[:, :-2], steps, padded[:, 2:]], dim=2))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), _Neighbours(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, steps: Tensor) -> Tensor:
        return steps + self.layers(steps)


def _mean_over(steps: int, first_offset: int, last_offset: int) -> Tensor:
    """[step, step] weights that average these neighbours. Past the window, its edge stands in."""
    places = (torch.arange(steps)[:, None] + torch.arange(first_offset, last_offset + 1)).clamp(0, steps - 1)
    return F.one_hot(places, steps).float().mean(dim=1)


class _LocalCues(nn.Module):
    """How much the stretches on either side of a step differ. That says nothing of the room, so it carries over."""

    contrasts: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        rows = [_mean_over(steps, -reach, -1) - _mean_over(steps, 1, reach) for reach in _CUE_REACH_STEPS]
        self.register_buffer("contrasts", torch.cat(rows), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        steps = int(features.shape[1])
        differences = self.contrasts @ features  # [batch, reach x step, width]
        distances = (differences * differences).mean(dim=2).reshape(-1, len(_CUE_REACH_STEPS), steps)
        return (distances + 1e-4).sqrt().transpose(1, 2)  # [batch, step, reach]


class DetectionNetwork(nn.Module):
    surroundings: Tensor
    whitening: Tensor
    bins: Tensor
    strides: Tensor

    def __init__(
        self, config: DetectionConfig, layout: FeatureLayout, classes: int, finest_step_seconds: float
    ) -> None:
        super().__init__()
        self.layout, self.finest_step_seconds = layout, finest_step_seconds
        steps, width, levels = config.window_steps, config.width, len(level_strides(config.window_steps))
        content_width = layout.content.stop - layout.content.start
        self.cues, self.dropout = _LocalCues(steps), nn.Dropout(config.dropout)
        self.embed = nn.Linear(2 * content_width + len(_CUE_REACH_STEPS) * len(layout.compared) + 1, width)
        self.stem = _Block(width)
        self.upward = nn.ModuleList(_Block(width) for _ in range(levels))
        self.downward = nn.ModuleList(_Block(width) for _ in range(levels - 1))
        self.level_codes = nn.Parameter(torch.zeros(levels, width))
        self.tower = nn.Sequential(nn.LayerNorm(width), _Neighbours(width, width), nn.ReLU())
        self.classifier = nn.Linear(width, classes)
        self.distances = _Neighbours(width, 2 * DISTANCE_BINS)
        self.step_classifier = nn.Linear(width, classes)
        self.boundaries = nn.Linear(width, 2)
        for layer in (self.classifier, self.step_classifier, self.boundaries):
            nn.init.constant_(layer.bias, _FIRST_LOGIT)
        surroundings = _mean_over(steps, -_SURROUNDING_STEPS, _SURROUNDING_STEPS)
        self.register_buffer("surroundings", surroundings, persistent=False)
        motion_width = layout.all_motion.stop - layout.all_motion.start if layout.all_motion else 0
        self.register_buffer("whitening", torch.eye(motion_width), persistent=bool(motion_width))
        self.register_buffer("bins", torch.arange(DISTANCE_BINS, dtype=torch.float32), persistent=False)
        self.register_buffer("strides", torch.tensor(anchors(steps)[1][:, None]).float(), persistent=False)

    def adapt(self, features: Tensor) -> None:
        """Takes [snippets, width] from the training videos."""
        if self.layout.all_motion and len(features) > 1:
            variances, axes = torch.linalg.eigh(features[:, self.layout.all_motion].T.cov())
            self.whitening.copy_(axes * (variances.clamp(min=0) + _WHITENING_FLOOR).rsqrt() @ axes.T)

    def _content(self, features: Tensor) -> Tensor:
        content, motion = features[..., self.layout.content], self.layout.all_motion
        if motion is None:
            return content
        # Motion's channels rise and fall together, and what moves where shows only in their small differences.
        whitened = features[..., motion] @ self.whitening
        return torch.cat([content[..., : motion.start], whitened, content[..., motion.stop :]], dim=2)

    def _inputs(self, features: Tensor, time_scale: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            cues = [self.cues(features[..., part].float().detach()) for part in self.layout.compared]
        content = self.dropout(self._content(features))
        standing_out = content - self.surroundings @ content
        coarseness = (time_scale[:, None, :1] / self.finest_step_seconds).log()  # [batch, 1, 1]
        return torch.cat([content, standing_out, *cues, coarseness.expand(-1, int(features.shape[1]), -1)], dim=2)

    def _pyramid(self, hidden: Tensor) -> list[Tensor]:
        """Finest level first. Each also hears from the coarser ones, which see further."""
        levels: list[Tensor] = []
        for block in self.upward:
            if levels:
                hidden = torch.maximum(hidden[:, 0::2], hidden[:, 1::2])
            hidden = block(hidden)
            levels.append(hidden)
        for index in reversed(range(len(self.downward))):
            steps, width = map(int, levels[index].shape[1:])
            doubled = torch.cat([levels[index + 1]] * 2, dim=2).reshape(-1, steps, width)
            levels[index] = self.downward[index]((levels[index] + doubled) / 2)
        return levels

    def logits(self, features: Tensor, time_scale: Tensor) -> dict[str, Tensor]:
        levels = self._pyramid(self.stem(self.embed(self._inputs(features, time_scale))))
        towers = [self.tower(level + self.level_codes[index]) for index, level in enumerate(levels)]
        distances = torch.cat([self.distances(tower) for tower in towers], dim=1)  # [batch, anchor, 2 x bins]
        distances = distances.reshape(-1, len(self.strides), 2, DISTANCE_BINS).float()
        start, end = self.boundaries(towers[0]).unbind(dim=2)
        return {
            "class_scores": self.classifier(torch.cat(towers, dim=1)),  # [batch, anchor, class]
            "distance_bins": distances,
            "distances": (distances.softmax(dim=3) * self.bins).sum(dim=3) * self.strides,  # [batch, anchor, 2]
            "presence": self.step_classifier(towers[0]),  # [batch, step, class]
            "start": start,
            "end": end,
        }

    def forward(self, features: Tensor, time_scale: Tensor) -> dict[str, Tensor]:
        logits = self.logits(features, time_scale)
        chances = {name: logits[name].sigmoid() for name in ("class_scores", "presence", "start", "end")}
        return chances | {"distances": logits["distances"]}
