"""torchvision's Faster R-CNN for people, with static shapes.

Its layers and weights are torchvision's. RoIAlign and NMS are rewritten as sampling and matrix operations,
because TensorRT has them only as plugins that cannot be compiled without a GPU.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import ResNet
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from abn_core.config import DetectorConfig, ExtractorConfig
from abn_core.model.extractors.boxes import best_after_nms, box_area
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, normalised
from abn_core.model.tensors import constant, take_rows
from abn_core.model.weights import load_every_key, read_weights_file

_PERSON, _COCO_CLASSES = 1, 91
_CANDIDATES = 32
_ROI_BINS, _SAMPLES_PER_BIN = 7, 2
_STRIDES = (4, 8, 16, 32)
_MAX_LOG_GROWTH = math.log(1000 / 16)


def torchvision_model(config: DetectorConfig) -> Any:
    """`fasterrcnn_resnet50_fpn`, without weights."""
    resnet = ResNet(Bottleneck, list(config.stage_depths), norm_layer=lambda width: FrozenBatchNorm2d(width, eps=0.0))
    layers = {f"layer{index + 1}": str(index) for index in range(4)}
    return FasterRCNN(BackboneWithFPN(resnet, layers, [256, 512, 1024, 2048], config.pyramid_width), _COCO_CLASSES)


def _moved(boxes: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    size = boxes[..., 2:] - boxes[..., :2]
    centre = boxes[..., :2] + size * (0.5 + deltas[..., :2])
    half = size * deltas[..., 2:].clamp(max=_MAX_LOG_GROWTH).exp() / 2
    return torch.minimum(torch.cat([centre - half, centre + half], dim=-1).clamp(min=0), limits)


def _pooled(maps: list[Tensor], boxes: Tensor) -> Tensor:
    """torchvision's MultiScaleRoIAlign. The levels are stacked into one picture, so one sampling serves all."""
    heights = tuple(int(each.shape[2]) for each in maps)
    widths = tuple(int(each.shape[3]) for each in maps)
    tops = tuple(sum(heights[:index]) for index in range(len(maps)))
    padded = [F.pad(each.float(), (0, widths[0] - width)) for each, width in zip(maps, widths, strict=True)]
    atlas = torch.cat(padded, dim=2)  # [N, channels, all heights, first width]

    side_pixels = box_area(boxes).clamp(min=1).sqrt()
    level = (2 + (side_pixels / 224).log() / math.log(2) + 1e-6).floor().clamp(0, 3).long()  # [N, boxes]
    stride, height, width, top = (
        constant(each, boxes.device)[level][..., None] for each in (_STRIDES, heights, widths, tops)
    )

    points = _ROI_BINS * _SAMPLES_PER_BIN
    shares = (torch.arange(points, device=boxes.device, dtype=torch.float32) + 0.5) / points
    low = boxes[..., :2] / stride
    size = ((boxes[..., 2:] - boxes[..., :2]) / stride).clamp(min=1)
    x = torch.minimum(low[..., :1] + size[..., :1] * shares, width - 1)  # [N, boxes, points], in the atlas
    y = torch.minimum(low[..., 1:] + size[..., 1:] * shares, height - 1) + top
    across = (x * (2 / (widths[0] - 1)) - 1)[:, :, None, :].expand(-1, -1, points, -1)
    down = (y * (2 / (sum(heights) - 1)) - 1)[:, :, :, None].expand(-1, -1, -1, points)
    grid = torch.stack([across, down], dim=-1).flatten(1, 2)  # [N, boxes * points, points, 2]
    bins = F.avg_pool2d(F.grid_sample(atlas, grid, align_corners=True), _SAMPLES_PER_BIN)
    bins = bins.reshape(-1, int(atlas.shape[1]), int(boxes.shape[1]), _ROI_BINS**2)
    return bins.transpose(1, 2).flatten(2)  # [N, boxes, channels * bins²]


def _current_key(published: str) -> str:
    """The published file predates the move of these convolutions into Sequentials."""
    key = re.sub(r"(rpn\.head\.conv)\.(?=weight|bias)", r"\1.0.0.", published)
    return re.sub(r"(fpn\.(?:inner|layer)_blocks\.\d)\.(?=weight|bias)", r"\1.0.", key)


class StaticFasterRcnn(nn.Module):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        assert extractor.detector
        self.config = config = extractor.detector
        self.network = torchvision_model(config).eval()
        weights = {_current_key(key): value for key, value in read_weights_file(config.weights).items()}
        load_every_key(self.network, weights, config.weights)
        self._padding = (0, -config.width_pixels % _STRIDES[-1], 0, -config.height_pixels % _STRIDES[-1])
        blank = F.pad(torch.zeros(1, 3, config.height_pixels, config.width_pixels), self._padding)
        with torch.no_grad():
            maps = list(self.network.backbone(blank).values())
        anchors = self.network.rpn.anchor_generator(ImageList(blank, [blank.shape[2:]]), maps)[0]
        self.register_buffer("anchors", anchors.int(), persistent=False)  # whole numbers, which fp16 would round

    def _proposals(self, maps: list[Tensor], limits: Tensor) -> tuple[Tensor, Tensor]:
        count, found, first = self.config.region_proposals, [], 0
        for logits, deltas in zip(*self.network.rpn.head(maps), strict=True):
            logits = logits.float().permute(0, 2, 3, 1).flatten(1)
            anchors = self.get_buffer("anchors")[first : first + int(logits.shape[1])].float()
            boxes = _moved(anchors, deltas.float().permute(0, 2, 3, 1).reshape(-1, len(anchors), 4), limits)
            found.append(best_after_nms(boxes, logits.sigmoid(), count, self.network.rpn.nms_thresh))
            first += int(logits.shape[1])
        boxes, scores = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        scores, order = scores.topk(min(count, int(scores.shape[1])), dim=1)
        return take_rows(boxes, order), (scores > 0).float()

    def forward(self, detector_frame: Tensor) -> dict[str, Tensor]:
        heads, pixels = self.network.roi_heads, normalised(detector_frame, IMAGENET_MEAN, IMAGENET_STD, self)
        maps = list(self.network.backbone(F.pad(pixels, self._padding)).values())
        limits = constant((self.config.width_pixels, self.config.height_pixels) * 2, pixels.device)
        proposals, is_real = self._proposals(maps, limits)
        count = int(proposals.shape[1])
        regions = _pooled(maps[:4], proposals).flatten(0, 1).to(pixels.dtype)
        logits, deltas = heads.box_predictor(heads.box_head(regions))  # [N * count, classes], and four for each
        scores = logits.float().softmax(dim=1)[:, _PERSON].reshape(-1, count) * is_real
        deltas = deltas[:, 4 * _PERSON : 4 * _PERSON + 4].float() / constant(heads.box_coder.weights, pixels.device)
        boxes = _moved(proposals, deltas.reshape(-1, count, 4), limits)
        boxes, scores = best_after_nms(boxes, scores, count, heads.nms_thresh)
        scores, order = scores.topk(_CANDIDATES, dim=1)
        return {"boxes": take_rows(boxes, order) / limits, "box_scores": scores}
