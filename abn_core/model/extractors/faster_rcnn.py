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

from abn_core.config import DetectorConfig
from abn_core.model.tensors import constant, take_rows
from abn_core.model.weights import IMAGENET_MEAN, IMAGENET_STD, load_every_key, normalised, read_weights_file

_PERSON, _COCO_CLASSES = 1, 91
_CANDIDATES = 32
_NMS_ROUNDS = 8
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


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _best_after_nms(boxes: Tensor, scores: Tensor, ranked: int, iou_limit: float) -> tuple[Tensor, Tensor]:
    """The `ranked` best boxes, with zero scores for the suppressed. Each round settles one more link of a chain."""
    scores, order = scores.topk(min(ranked, int(scores.shape[1])), dim=1)
    boxes = take_rows(boxes, order)
    low = torch.maximum(boxes[:, :, None, :2], boxes[:, None, :, :2])
    sides = (torch.minimum(boxes[:, :, None, 2:], boxes[:, None, :, 2:]) - low).clamp(min=0)
    overlap, area = sides[..., 0] * sides[..., 1], _area(boxes)
    rank = torch.arange(int(scores.shape[1]), device=boxes.device)
    beats = (overlap > iou_limit * (area[:, :, None] + area[:, None] - overlap)).float() * (
        rank[:, None] < rank
    ).float()
    kept = alive = (area > 1e-4).float()[:, None]
    for _ in range(_NMS_ROUNDS):
        kept = alive * (1 - (kept @ beats).clamp(max=1))
    return boxes, scores * kept[:, 0]


def _pooled(maps: list[Tensor], boxes: Tensor) -> Tensor:
    """torchvision's MultiScaleRoIAlign. The levels are stacked into one picture, so one sampling serves all."""
    heights, widths = (tuple(int(each.shape[axis]) for each in maps) for axis in (2, 3))
    atlas = torch.cat(
        [F.pad(each.float(), (0, widths[0] - width)) for each, width in zip(maps, widths, strict=True)], dim=2
    )
    level = (2 + (_area(boxes).clamp(min=1).sqrt() / 224).log() / math.log(2) + 1e-6).floor().clamp(0, 3).long()
    tops = tuple(sum(heights[:index]) for index in range(len(maps)))
    stride, height, width, top = (
        constant(each, boxes.device)[level][..., None] for each in (_STRIDES, heights, widths, tops)
    )
    points = _ROI_BINS * _SAMPLES_PER_BIN
    shares = (torch.arange(points, device=boxes.device, dtype=torch.float32) + 0.5) / points
    low, size = boxes[..., :2] / stride, ((boxes[..., 2:] - boxes[..., :2]) / stride).clamp(min=1)
    x = torch.minimum(low[..., :1] + size[..., :1] * shares, width - 1) * (2 / (widths[0] - 1)) - 1
    y = (torch.minimum(low[..., 1:] + size[..., 1:] * shares, height - 1) + top) * (2 / (sum(heights) - 1)) - 1
    grid = torch.stack([x[:, :, None, :] + 0 * y[..., None], y[..., None] + 0 * x[:, :, None, :]], dim=-1).flatten(1, 2)
    bins = F.avg_pool2d(F.grid_sample(atlas, grid, align_corners=True), _SAMPLES_PER_BIN)
    return bins.reshape(-1, int(atlas.shape[1]), int(boxes.shape[1]), _ROI_BINS**2).transpose(1, 2).flatten(2)


class StaticFasterRcnn(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config, self.network = config, torchvision_model(config).eval()
        # The published file predates the move of these convolutions into Sequentials.
        weights = {
            re.sub(
                r"(fpn\.(?:inner|layer)_blocks\.\d)\.(?=weight|bias)",
                r"\1.0.",
                re.sub(r"(rpn\.head\.conv)\.(?=weight|bias)", r"\1.0.0.", key),
            ): value
            for key, value in read_weights_file(config.weights).items()
        }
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
            found.append(_best_after_nms(boxes, logits.sigmoid(), count, self.network.rpn.nms_thresh))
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
        logits, deltas = heads.box_predictor(
            heads.box_head(_pooled(maps[:4], proposals).flatten(0, 1).to(pixels.dtype))
        )
        scores = logits.float().softmax(dim=1)[:, _PERSON].reshape(-1, count) * is_real
        deltas = deltas[:, 4 * _PERSON : 4 * _PERSON + 4].float() / constant(heads.box_coder.weights, pixels.device)
        boxes, scores = _best_after_nms(
            _moved(proposals, deltas.reshape(-1, count, 4), limits), scores, count, heads.nms_thresh
        )
        scores, order = scores.topk(_CANDIDATES, dim=1)
        return {"boxes": take_rows(boxes, order) / limits, "box_scores": scores}
