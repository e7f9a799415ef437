"""X-CLIP and CLIP."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import ExtractorConfig, Pretrained
from abn_core.errors import AbnError
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, normalised
from abn_core.model.weights import from_hub

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def load_clip(source: Pretrained) -> Any:
    from transformers import AutoModel

    model = from_hub(AutoModel, source)
    if model.config.model_type not in ("clip", "xclip"):
        raise AbnError(
            f"{source.weights} is a {model.config.model_type} model. Name a CLIP or X-CLIP model; or, for a backbone "
            'without words, set kind = "transformers" or "timm".'
        )
    return model


class ClipTower(nn.Module):
    """The vision tower of X-CLIP or CLIP, on the middle `encoded_frames` of each snippet."""

    def __init__(self, source: Pretrained, encoded_frames: int) -> None:
        super().__init__()
        model = load_clip(source)
        self.vision, self.projection, self.encoded_frames = model.vision_model, model.visual_projection, encoded_frames
        self.side_pixels = model.config.vision_config.image_size
        self.cells = self.side_pixels // model.config.vision_config.patch_size
        is_xclip = model.config.model_type == "xclip"
        self.mean, self.std = (IMAGENET_MEAN, IMAGENET_STD) if is_xclip else (_CLIP_MEAN, _CLIP_STD)
        for layer in self.vision.encoder.layers if is_xclip else ():
            layer.num_frames = encoded_frames

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        count, cells = self.encoded_frames, self.cells
        first = int(frames.shape[1]) // 2 - count // 2
        middle = frames[:, first : first + count].flatten(0, 1)  # [N * count, side, side, 3]
        pixels = normalised(middle, self.mean, self.std, self)
        if int(pixels.shape[-1]) != self.side_pixels:
            pixels = F.interpolate(pixels, size=self.side_pixels, mode="bilinear")
        tokens = self.vision(pixel_values=pixels).last_hidden_state
        tokens = self.vision.post_layernorm(tokens)  # [N * count, 1 + cells², width]
        patches = tokens[:, 1:].float().reshape(-1, count, cells, cells, int(tokens.shape[-1]))
        summaries = self.projection(tokens[:, 0]).float().reshape(-1, count, self.projection.out_features)
        return {
            "feature_map": patches.mean(dim=1).permute(0, 3, 1, 2),
            "embedding": F.normalize(summaries.mean(dim=1), dim=-1),
        }


class ClipBackbone(ClipTower):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__(extractor.backbone, extractor.backbone.encoded_frames)
