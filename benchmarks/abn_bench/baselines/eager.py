"""Features the usual way: eager PyTorch, at the publishers' settings, one snippet every 16 frames."""

from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from transformers import AutoModelForObjectDetection

from abn_core.config import ExtractorConfig
from abn_core.model.extractors.clip import load_clip
from abn_core.model.extractors.kinetics import SlowOnly
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD
from abn_core.model.weights import from_hub

SNIPPET_FRAMES = 16
SNIPPET_SECONDS = SNIPPET_FRAMES / 30


def _snippets(video: Path, count: int) -> Iterator[Tensor]:
    """Every second frame of each snippet, as [8, 3, H, W] in 0..1."""
    with av.open(video) as container:
        frames = container.decode(video=0)
        for _ in range(count):
            images = [next(frames) for _ in range(SNIPPET_FRAMES)][::2]
            yield (
                torch.from_numpy(np.stack([each.to_ndarray(format="rgb24") for each in images])).permute(0, 3, 1, 2)
                / 255
            )


def _resized(images: Tensor, short_side: int, long_side: int = 1333) -> Tensor:
    scale = min(short_side / min(images.shape[2:]), long_side / max(images.shape[2:]))
    return F.interpolate(images, scale_factor=scale, mode="bilinear")


def publishers_settings(extractor: ExtractorConfig, video: Path, count: int) -> Callable[[], None]:
    """X-CLIP on 8 frames and DETR at 800 pixels. Fusion and proposals are left out, in the baseline's favour."""
    assert extractor.detector
    vision, detector = (
        load_clip(extractor.backbone).vision_model,
        from_hub(AutoModelForObjectDetection, extractor.detector),
    )
    normalise, side = torchvision.transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD), vision.config.image_size

    @torch.inference_mode()
    def run() -> None:
        for frames in _snippets(video, count):
            vision(pixel_values=normalise(torchvision.transforms.functional.center_crop(_resized(frames, side), side)))
            detector(pixel_values=normalise(_resized(frames[4:5], 800)))

    return run


def papers_recipe(video: Path, count: int) -> Callable[[], None]:
    """Faster R-CNN at 800 pixels, and SlowOnly R50 once for the scene and once for the agents. Weights are seeded."""
    torch.manual_seed(0)
    detector = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    backbone = SlowOnly((3, 4, 6, 3), 64).eval()

    @torch.inference_mode()
    def run() -> None:
        for frames in _snippets(video, count):
            clip = ((_resized(frames, 256) - 0.45) / 0.225).transpose(0, 1)[None]
            backbone(clip).mean(dim=(2, 3))
            boxes = detector([frames[4]])[0]["boxes"][:5] * 256 / min(frames.shape[2:])
            torchvision.ops.roi_align(backbone(clip), [boxes], 7, 1 / 32, aligned=True).amax(dim=(2, 3))

    return run
