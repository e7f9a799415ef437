"""Any image model that timm or transformers loads, by name or folder, on the middle frame of each snippet."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abn_core.config import BackboneConfig, ExtractorConfig
from abn_core.errors import ModelError, first_line
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, normalised
from abn_core.model.weights import from_hub

_MAX_CELLS = 8  # a finer map would only make every later stage slower


def _load_timm(config: BackboneConfig) -> Any:
    import timm

    location = f"hf-hub:{config.weights}" + (f"@{config.revision}" if config.revision else "")
    if Path(config.weights).is_dir():
        location = f"local-dir:{config.weights}"
    elif "/" not in config.weights:
        location = config.weights  # one of timm's own names
    try:
        model = timm.create_model(location, pretrained=True, num_classes=0)
        if model.pretrained_cfg.get("fixed_input_size"):
            model = timm.create_model(location, pretrained=True, num_classes=0, img_size=config.frame_pixels)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        raise ModelError(
            f"timm cannot load {config.weights}: {first_line(error)} Check the name, or give a folder that holds it."
        ) from None
    return model.eval()


def _as_map(output: Tensor, is_channels_last: bool) -> Tensor:
    """[N, channels, cells, cells], from that or from tokens. Class and register tokens come first, and are dropped."""
    if output.ndim == 4:
        return output.permute(0, 3, 1, 2) if is_channels_last else output
    tokens, width = int(output.shape[1]), int(output.shape[2])
    cells = math.isqrt(tokens)
    return output[:, tokens - cells * cells :].transpose(1, 2).reshape(-1, width, cells, cells)


def _fix_positions(embeddings: Any) -> None:
    """The frame's size never changes, so positions are resized once. ONNX lacks some ways of doing it."""
    resize = embeddings.interpolate_pos_encoding

    def resized_once(*arguments: Any) -> Tensor:
        if not hasattr(embeddings, "fixed_positions"):
            embeddings.register_buffer("fixed_positions", resize(*arguments).detach(), persistent=False)
        return embeddings.fixed_positions

    embeddings.interpolate_pos_encoding = resized_once


class _ImageBackbone(nn.Module):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def _map(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def _check(self, config: BackboneConfig) -> None:
        side = config.frame_pixels
        try:
            self(torch.zeros(1, 1, side, side, 3))
        except (ValueError, RuntimeError, TypeError, AttributeError, AssertionError, IndexError) as error:
            raise ModelError(
                f"{config.weights} gives no feature map for a picture of {side} pixels ({first_line(error)}). "
                "Name an image model, and set frame_pixels to a size that it takes."
            ) from None

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        middle = frames[:, int(frames.shape[1]) // 2]  # [N, side, side, 3]
        feature_map = self._map(normalised(middle, self.mean, self.std, self)).float()
        block = math.ceil(int(feature_map.shape[-1]) / _MAX_CELLS)
        return {"feature_map": nn.functional.avg_pool2d(feature_map, block) if block > 1 else feature_map}


class TimmBackbone(_ImageBackbone):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        self.model = _load_timm(extractor.backbone)
        self.mean, self.std = (tuple(self.model.pretrained_cfg[name]) for name in ("mean", "std"))
        self._check(extractor.backbone)

    def _map(self, pixels: Tensor) -> Tensor:
        return _as_map(self.model.forward_features(pixels), getattr(self.model, "output_fmt", "") == "NHWC")


class TransformersBackbone(_ImageBackbone):
    def __init__(self, extractor: ExtractorConfig) -> None:
        from transformers import AutoModel, ImageProcessingMixin

        super().__init__()
        config = extractor.backbone
        model = from_hub(AutoModel, config, unused="pooler.")
        self.model = getattr(model, "vision_model", model)
        if hasattr(getattr(self.model, "embeddings", None), "interpolate_pos_encoding"):
            _fix_positions(self.model.embeddings)
        try:
            settings, _ = ImageProcessingMixin.get_image_processor_dict(config.weights, revision=config.revision)
        except OSError:
            raise ModelError(
                f"{config.weights} has no preprocessor_config.json, so its pixels' scale is unknown. Save its "
                'image processor beside it; or, for one of timm\'s models, set kind = "timm".'
            ) from None
        self.mean, self.std = (
            tuple(settings.get("image_mean", IMAGENET_MEAN)),
            tuple(settings.get("image_std", IMAGENET_STD)),
        )
        self._check(config)

    def _map(self, pixels: Tensor) -> Tensor:
        return _as_map(self.model(pixel_values=pixels).last_hidden_state, is_channels_last=False)
