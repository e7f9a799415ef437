"""SlowOnly and SlowFast ResNets, with modules named as PyTorchVideo's checkpoints name them."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from abn_core.config import ExtractorConfig
from abn_core.errors import AbnError
from abn_core.model.extractors.pixels import normalised
from abn_core.model.weights import load_every_key, read_weights_file

_SLOW_TEMPORAL_KERNELS = (1, 1, 3, 3)
_FAST_FRAMES_PER_SLOW = 4
_SLOW_WIDTH_PER_FAST = 8


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _conv(inputs: int, outputs: int, time: int = 1, space: int = 1, stride: int = 1, time_stride: int = 1) -> nn.Conv3d:
    padding = (time // 2, space // 2, space // 2)
    return nn.Conv3d(inputs, outputs, (time, space, space), (time_stride, stride, stride), padding, bias=False)


def _stem(width: int, time: int) -> nn.Module:
    pool = nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1))
    return _named(conv=_conv(3, width, time, 7, 2), norm=nn.BatchNorm3d(width), relu=nn.ReLU(), pool=pool)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, time: int, stride: int) -> None:
        super().__init__()
        self.reshapes = inputs != 4 * inner or stride != 1
        if self.reshapes:
            self.branch1_conv = _conv(inputs, 4 * inner, stride=stride)
            self.branch1_norm = nn.BatchNorm3d(4 * inner)
        self.branch2 = _named(
            conv_a=_conv(inputs, inner, time=time),
            norm_a=nn.BatchNorm3d(inner),
            relu_a=nn.ReLU(),
            conv_b=_conv(inner, inner, space=3, stride=stride),
            norm_b=nn.BatchNorm3d(inner),
            relu_b=nn.ReLU(),
            conv_c=_conv(inner, 4 * inner),
            norm_c=nn.BatchNorm3d(4 * inner),
        )

    def forward(self, clip: Tensor) -> Tensor:
        shortcut = self.branch1_norm(self.branch1_conv(clip)) if self.reshapes else clip
        return torch.relu(shortcut + self.branch2(clip))


def _stage(inputs: int, inner: int, depth: int, time: int, stride: int) -> nn.Module:
    rest = [_Bottleneck(4 * inner, inner, time, 1) for _ in range(depth - 1)]
    return _named(res_blocks=nn.Sequential(_Bottleneck(inputs, inner, time, stride), *rest))


class SlowOnly(nn.Module):
    def __init__(self, depths: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(_stem(width, 1))
        for index, (depth, time) in enumerate(zip(depths, _SLOW_TEMPORAL_KERNELS, strict=True)):
            inner = width << index
            self.blocks.append(_stage(2 * inner if index else width, inner, depth, time, 2 if index else 1))

    def forward(self, clip: Tensor) -> Tensor:
        """[N, 3, frames, H, W] to the temporal mean of the last map."""
        return self.blocks(clip).mean(dim=2)


class _TwoPathways(nn.Module):
    def __init__(self, slow: nn.Module, fast: nn.Module, lateral_width: int | None) -> None:
        super().__init__()
        self.multipathway_blocks = nn.ModuleList([slow, fast])
        self.multipathway_fusion = None
        if lateral_width:
            conv = _conv(lateral_width, 2 * lateral_width, time=7, time_stride=_FAST_FRAMES_PER_SLOW)
            self.multipathway_fusion = _named(
                conv_fast_to_slow=conv, norm=nn.BatchNorm3d(2 * lateral_width), relu=nn.ReLU()
            )

    def forward(self, slow: Tensor, fast: Tensor) -> tuple[Tensor, Tensor]:
        slow, fast = self.multipathway_blocks[0](slow), self.multipathway_blocks[1](fast)
        if self.multipathway_fusion is not None:
            slow = torch.cat([slow, self.multipathway_fusion(fast)], dim=1)
        return slow, fast


class SlowFast(nn.Module):
    def __init__(self, depths: tuple[int, ...], width: int) -> None:
        super().__init__()
        slow_width, fast_width = width, width // _SLOW_WIDTH_PER_FAST
        self.blocks = nn.ModuleList([_TwoPathways(_stem(slow_width, 1), _stem(fast_width, 5), fast_width)])
        for index, (depth, time) in enumerate(zip(depths, _SLOW_TEMPORAL_KERNELS, strict=True)):
            inner, stride = width << index, 2 if index else 1
            slow = _stage(slow_width + 2 * fast_width, inner, depth, time, stride)
            fast = _stage(fast_width, inner // _SLOW_WIDTH_PER_FAST, depth, 3, stride)
            slow_width, fast_width = 4 * inner, 4 * inner // _SLOW_WIDTH_PER_FAST
            self.blocks.append(_TwoPathways(slow, fast, fast_width if index < 3 else None))

    def forward(self, clip: Tensor) -> Tensor:
        frames = int(clip.shape[2])
        slow_frames = torch.linspace(0, frames - 1, frames // _FAST_FRAMES_PER_SLOW, device=clip.device).long()
        slow, fast = clip.index_select(2, slow_frames), clip
        for block in self.blocks:
            slow, fast = block(slow, fast)
        return torch.cat([slow.mean(dim=2), fast.mean(dim=2)], dim=1)


class _KineticsBackbone(nn.Module):
    def __init__(self, resnet: nn.Module, location: str, classifier_prefix: str) -> None:
        super().__init__()
        self.resnet = resnet
        saved = read_weights_file(location)
        saved = saved.get("model_state", saved)
        load_every_key(resnet, {key: value for key, value in saved.items() if classifier_prefix not in key}, location)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        count, side = int(frames.shape[1]), int(frames.shape[2])
        pixels = normalised(frames.flatten(0, 1), (0.45,) * 3, (0.225,) * 3, self)
        clip = pixels.reshape(-1, count, 3, side, side).transpose(1, 2)  # [N, 3, frames, side, side]
        return {"feature_map": self.resnet(clip).float()}


class SlowOnlyBackbone(_KineticsBackbone):
    def __init__(self, extractor: ExtractorConfig) -> None:
        config = extractor.backbone
        super().__init__(SlowOnly(config.stage_depths, config.stem_width), config.weights, "blocks.5.proj.")


class SlowFastBackbone(_KineticsBackbone):
    def __init__(self, extractor: ExtractorConfig) -> None:
        if extractor.backbone_frames % _FAST_FRAMES_PER_SLOW:
            raise AbnError(f"SlowFast cannot run on {extractor.backbone_frames} frames. Give it a multiple of four.")
        config = extractor.backbone
        super().__init__(SlowFast(config.stage_depths, config.stem_width), config.weights, "blocks.6.proj.")
