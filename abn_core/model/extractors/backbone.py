"""The backbone stage: a snippet's frames to one feature map, and a CLIP embedding where there is one."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import BackboneConfig, ExtractorConfig, Pretrained
from abn_core.errors import AbnError, first_line
from abn_core.model.extractors.motion import grey, motion_map, optical_flow
from abn_core.model.extractors.resnet3d import SlowFast, SlowOnly
from abn_core.model.weights import IMAGENET_MEAN, IMAGENET_STD, from_hub, load_every_key, normalised, read_weights_file

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_FLOW_LIMIT_PIXELS = 20.0


def load_clip(source: Pretrained) -> Any:
    from transformers import AutoModel

    model = from_hub(AutoModel, source)
    if model.config.model_type not in ("clip", "xclip"):
        raise AbnError(f"{source.weights} is a {model.config.model_type} model. Name a CLIP or X-CLIP model.")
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

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        count, cells = self.encoded_frames, self.cells
        first = int(frames.shape[1]) // 2 - count // 2
        pixels = normalised(frames[:, first : first + count].flatten(0, 1), self.mean, self.std, self)
        if int(pixels.shape[-1]) != self.side_pixels:
            pixels = F.interpolate(pixels, size=self.side_pixels, mode="bilinear")
        tokens = self.vision.post_layernorm(self.vision(pixel_values=pixels).last_hidden_state)
        width = int(tokens.shape[-1])
        patches = tokens[:, 1:].float().reshape(-1, count, cells, cells, width).mean(dim=1)
        embedding = self.projection(tokens[:, 0]).float().reshape(-1, count, self.projection.out_features)
        return patches.permute(0, 3, 1, 2), F.normalize(embedding.mean(dim=1), dim=-1)


class KineticsResNet(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.resnet = (SlowOnly if config.kind == "slowonly" else SlowFast)(config.stage_depths, config.stem_width)
        saved = read_weights_file(config.weights)
        classifier = f"blocks.{5 if config.kind == 'slowonly' else 6}.proj."
        weights = {key: value for key, value in saved.get("model_state", saved).items() if classifier not in key}
        load_every_key(self.resnet, weights, config.weights)

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        count, side = int(frames.shape[1]), int(frames.shape[2])
        pixels = normalised(frames.flatten(0, 1), (0.45,) * 3, (0.225,) * 3, self)
        return (self.resnet(pixels.reshape(-1, count, 3, side, side).transpose(1, 2)).float(),)


def two_stream_resnets(config: BackboneConfig, frames: int, classes: int) -> nn.ModuleDict:
    """The layout of a Two-Stream weights file: timm ResNets under `rgb.` and `flow.`."""
    from timm.models.resnet import Bottleneck, ResNet

    channels = tuple(config.stem_width << index for index in range(4))
    inputs = {"rgb": 3, "flow": 2 * (frames - 1)}
    return nn.ModuleDict(
        {
            name: ResNet(Bottleneck, config.stage_depths, num_classes=classes, in_chans=count, channels=channels)
            for name, count in inputs.items()
        }
    )


class TwoStream(nn.Module):
    """Class scores of the middle frame and of the stacked optical flow, kept as maps so that agents can be pooled."""

    def __init__(self, config: BackboneConfig, frames: int) -> None:
        super().__init__()
        if Path(config.weights).suffix in (".safetensors", ".pt", ".pth"):
            weights = read_weights_file(config.weights)
            self.streams = two_stream_resnets(config, frames, len(weights.get("rgb.fc.bias", [0])))
            load_every_key(self.streams, weights, config.weights)
            return
        import timm

        # timm spreads an image model's first layer over the flow channels, which is how TSN starts too.
        name = f"hf-hub:{config.weights}" + (f"@{config.revision}" if config.revision else "")
        try:
            rgb, flow = (timm.create_model(name, pretrained=True, in_chans=count) for count in (3, 2 * (frames - 1)))
        except (OSError, ValueError, RuntimeError) as error:
            raise AbnError(f"Cannot load {config.weights}: {first_line(error)} Name a timm ResNet or a file.") from None
        self.streams = nn.ModuleDict({"rgb": rgb, "flow": flow})

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        count, side = int(frames.shape[1]), int(frames.shape[2])
        image = normalised(frames[:, count // 2], IMAGENET_MEAN, IMAGENET_STD, self)
        flow = optical_flow(grey(frames[:, :-1].flatten(0, 1)), grey(frames[:, 1:].flatten(0, 1)))
        stack = (flow / _FLOW_LIMIT_PIXELS).clamp(-1, 1).reshape(-1, 2 * (count - 1), side, side).to(image.dtype)
        resnets: list[Any] = list(self.streams.values())
        maps = [
            resnet.fc(resnet.forward_features(pixels).permute(0, 2, 3, 1))
            for resnet, pixels in zip(resnets, (image, stack), strict=True)
        ]
        return (torch.cat(maps, dim=-1).float().permute(0, 3, 1, 2),)


class Backbone(nn.Module):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        self.config = config = extractor.backbone
        self.network: nn.Module
        if config.kind == "xclip":
            self.network = ClipTower(config, config.encoded_frames)
        elif config.kind == "two-stream":
            self.network = TwoStream(config, extractor.sampling.frames)
        else:
            self.network = KineticsResNet(config)
        self.clip = ClipTower(extractor.clip, 1) if extractor.clip else None

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """`frames` is uint8 [batch, group, frames, side, side, 3]."""
        group = int(frames.shape[1])
        frames = frames.float().flatten(0, 1)  # TensorRT allows nothing on uint8 but this cast
        outputs = dict(zip(("feature_map", "embedding"), self.network(frames), strict=False))
        if self.clip is not None:
            outputs["embedding"] = self.clip(frames)[1]
        if self.config.motion:
            motion = motion_map(frames[:, 0], frames[:, -1], int(outputs["feature_map"].shape[-1]))
            outputs["feature_map"] = torch.cat([outputs["feature_map"], motion], dim=1)
        return {name: value.reshape(-1, group, *map(int, value.shape[1:])) for name, value in outputs.items()}
