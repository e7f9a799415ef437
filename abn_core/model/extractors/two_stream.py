"""Two ResNets, on RGB and on optical flow."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abn_core.config import BackboneConfig, ExtractorConfig
from abn_core.errors import AbnError, first_line
from abn_core.model.extractors.motion import optical_flow
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, grey, normalised
from abn_core.model.weights import load_every_key, read_weights_file

_FLOW_LIMIT_PIXELS = 20.0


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

    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        config, frames = extractor.backbone, extractor.backbone_frames
        if frames < 2:
            raise AbnError("Two-Stream cannot run on one frame. Give it at least two.")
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

    def _class_map(self, stream: str, pixels: Tensor) -> Tensor:
        resnet: Any = self.streams[stream]
        return resnet.fc(resnet.forward_features(pixels).permute(0, 2, 3, 1))  # [N, cells, cells, classes]

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        count, side = int(frames.shape[1]), int(frames.shape[2])
        image = normalised(frames[:, count // 2], IMAGENET_MEAN, IMAGENET_STD, self)
        earlier, later = grey(frames[:, :-1].flatten(0, 1)), grey(frames[:, 1:].flatten(0, 1))
        flow = torch.stack(optical_flow(earlier, later), dim=1)  # [N * (frames - 1), 2, side, side]
        flow = (flow / _FLOW_LIMIT_PIXELS).clamp(-1, 1)
        stack = flow.reshape(-1, 2 * (count - 1), side, side).to(image.dtype)
        maps = torch.cat([self._class_map("rgb", image), self._class_map("flow", stack)], dim=-1)
        return {"feature_map": maps.float().permute(0, 3, 1, 2)}
