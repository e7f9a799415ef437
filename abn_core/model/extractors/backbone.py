"""The backbone stage: frames to feature maps, and to CLIP embeddings where there are any."""

from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import ExtractorConfig
from abn_core.model.extractors.clip import ClipTower
from abn_core.model.extractors.motion import motion_map
from abn_core.model.extractors.pixels import grey
from abn_core.model.tensors import in_groups
from abn_core.parts import BACKBONES


def _half_size_grey(frames: Tensor) -> Tensor:
    return F.avg_pool2d(grey(frames)[:, None], 2).squeeze(1)


class BackboneStage(nn.Module):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        self.adds_motion = extractor.backbone.motion and not extractor.has_motion_frames
        self.network = resolve_name(BACKBONES[extractor.backbone.kind].location)(extractor)
        self.clip = ClipTower(extractor.clip, 1) if extractor.clip else None

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """`frames` is uint8 [batch, passes, frames, side, side, 3]."""
        passes = int(frames.shape[1])
        frames = frames.float().flatten(0, 1)  # TensorRT allows nothing on uint8 but this cast
        outputs = self.network(frames)
        if self.clip is not None:
            outputs["embedding"] = self.clip(frames)["embedding"]
        if self.adds_motion:
            cells = int(outputs["feature_map"].shape[-1])
            motion = motion_map(_half_size_grey(frames[:, 0]), _half_size_grey(frames[:, -1]), cells)
            outputs["feature_map"] = torch.cat([outputs["feature_map"], motion], dim=1)
        return {name: in_groups(value, passes) for name, value in outputs.items()}
