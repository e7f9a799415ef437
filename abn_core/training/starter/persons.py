"""Distils DETR's persons into the head of the `map` detector."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss
from torchvision.transforms import v2

from abn_core.config import ExtractorConfig
from abn_core.model.extractors.boxes import box_area
from abn_core.model.extractors.clip import ClipTower
from abn_core.model.extractors.detr import Detr
from abn_core.model.extractors.map_detector import PersonHead, cell_middles
from abn_core.model.pooling import select_agents
from abn_core.model.tensors import take_rows
from abn_core.support.atomic import write_bytes
from abn_core.support.hardware import has_bf16

_VIEW_PIXELS = 320
_TEACHER_BATCH = 8
_MOSAIC_SHARE = 0.3
_MAX_PERSONS = 12
_EPOCHS, _BATCH = 24, 32
_BOX_WEIGHT = 2.0


@dataclass(frozen=True)
class Examples:
    maps: Tensor  # [n, channels, cells, cells], in fp16
    boxes: Tensor  # [n, persons, 4], largest first; an empty slot has a zero box
    blank_look: Tensor


def varied_views(pictures: Sequence[Tensor], count: int) -> Iterator[Tensor]:
    """Crops, mirrored and recoloured, some as mosaics of four: few rooms must stand for many. All are [H, W, 3]."""
    vary = v2.Compose(
        [
            v2.RandomResizedCrop(_VIEW_PIXELS, scale=(0.3, 1), ratio=(0.5, 2)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.5, 0.08)], 0.6),
            v2.RandomGrayscale(0.08),
        ]
    )

    def view() -> Tensor:
        return vary(pictures[int(torch.randint(len(pictures), ()))].permute(2, 0, 1))

    for _ in range(count):
        canvas = view().contiguous()
        if torch.rand(()) < _MOSAIC_SHARE:
            row, column = torch.randint(_VIEW_PIXELS // 4, 3 * _VIEW_PIXELS // 4, (2,)).tolist()
            for rows, columns in itertools.product(
                (slice(row), slice(row, None)), (slice(column), slice(column, None))
            ):
                tile = canvas[:, rows, columns]
                tile.copy_(v2.functional.resize(view(), list(tile.shape[1:])))
        yield canvas.permute(1, 2, 0)


@torch.no_grad()
def teach(teacher: ExtractorConfig, views: Iterator[Tensor]) -> Examples:
    """Runs the backbone and the detector of `teacher` on each view."""
    assert teacher.detector
    backbone, detector = ClipTower(teacher.backbone, 1).eval(), Detr(teacher).eval()
    side, maps, boxes = teacher.backbone.frame_pixels, [], []
    while batch := list(itertools.islice(views, _TEACHER_BATCH)):
        frames = torch.stack(batch)
        small = v2.functional.resize(frames.permute(0, 3, 1, 2), [side, side]).permute(0, 2, 3, 1)
        with torch.autocast("cpu", enabled=has_bf16()):
            found = detector(frames)
            maps.append(backbone(small[:, None])["feature_map"].half())
        chosen = teacher.detector.changed(max_agents=min(_MAX_PERSONS, found["boxes"].shape[1]))
        boxes.append(select_agents(found["boxes"], found["box_scores"], chosen)[0])
    blank_map = backbone(torch.zeros(1, 1, side, side, 3))["feature_map"][0]
    return Examples(torch.cat(maps), torch.cat(boxes), blank_map.mean(dim=(1, 2)))


def _cell_targets(boxes: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The box that each cell should give, and whether it should give one. A person has at least the nearest cell."""
    middles = (boxes[..., :2] + boxes[..., 2:]) / 2  # [n, persons, 2]
    reach = ((boxes[..., 2:] - boxes[..., :2]) / 4).clamp(min=0.6 / cells)
    offsets = cell_middles(cells, boxes.device)[:, None] - middles[:, None]  # [n, cells², persons, 2]
    distance = (offsets.abs() / reach[:, None]).amax(dim=-1)
    distance = distance.masked_fill(box_area(boxes)[:, None] == 0, math.inf)
    nearest = distance.min(dim=2)
    return take_rows(boxes, nearest.indices), nearest.values <= 1


def train_person_head(examples: Examples) -> PersonHead:
    _, channels, cells, _ = examples.maps.shape
    head = PersonHead(channels, cells)
    head.blank_look.copy_(examples.blank_look)
    wanted_boxes, is_person = _cell_targets(examples.boxes, cells)
    batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(is_person)).split(_BATCH)]
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(batches), pct_start=0.1)
    for batch in batches:
        boxes, logits = head(examples.maps[batch].float())
        chosen = is_person[batch]
        score_loss = F.binary_cross_entropy_with_logits(logits, chosen.float(), reduction="sum")
        box_loss = generalized_box_iou_loss(boxes[chosen], wanted_boxes[batch][chosen], reduction="sum")
        optimizer.zero_grad()
        ((score_loss + _BOX_WEIGHT * box_loss) / chosen.sum().clamp(min=1)).backward()
        optimizer.step()
        schedule.step()
    return head.eval()


def save_person_head(head: PersonHead, path: Path) -> None:
    weights = {name: value.half().contiguous() for name, value in head.state_dict().items()}
    write_bytes(path, safetensors.torch.save(weights))
