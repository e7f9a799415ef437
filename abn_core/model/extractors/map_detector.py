"""Finds persons on the backbone's own map, with a small head that learned from DETR. It needs no pass over pixels."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import ExtractorConfig
from abn_core.errors import AbnError
from abn_core.model.extractors.boxes import best_after_nms
from abn_core.model.tensors import constant
from abn_core.model.weights import load_every_key, read_weights_file

_SHIPPED = Path(__file__).parents[2] / "data"
_WIDTH, _BLOCKS = 128, 3
_NMS_IOU = 0.45
_SAME_BACKBONE_COSINE = 0.99


class PersonHead(nn.Module):
    """Each cell scores the person whose middle it is near, and places that person's box."""

    blank_look: Tensor

    def __init__(self, channels: int, cells: int) -> None:
        super().__init__()
        self.register_buffer("blank_look", torch.zeros(channels))  # its backbone's answer to a black frame
        self.embed = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(channels, _WIDTH, 1))
        self.place = nn.Parameter(torch.zeros(_WIDTH, cells, cells))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, _WIDTH),
                nn.Conv2d(_WIDTH, _WIDTH // 2, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(_WIDTH // 2, _WIDTH, 3, padding=1),
            )
            for _ in range(_BLOCKS)
        )
        self.output = nn.Conv2d(_WIDTH, 5, 1)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        """[N, channels, cells, cells] to boxes [N, cells², 4] and logits [N, cells²]."""
        hidden = self.embed(feature_map) + self.place
        for block in self.blocks:
            hidden = hidden + block(hidden)
        outputs = self.output(hidden).float().flatten(2).transpose(1, 2)  # [N, cells², 5]
        cells = int(feature_map.shape[-1])
        middle = cell_middles(cells, outputs.device) + outputs[..., :2] / cells
        half_size = outputs[..., 2:4].sigmoid() / 2
        return torch.cat([middle - half_size, middle + half_size], dim=-1), outputs[..., 4]


def cell_middles(cells: int, device: torch.device) -> Tensor:
    """[cells², 2]: across and down, as shares of the frame."""
    places = [(index + 0.5) / cells for index in range(cells)]
    return constant(tuple(value for down in places for across in places for value in (across, down)), device).view(
        -1, 2
    )


class MapDetector(nn.Module):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        assert extractor.detector
        self.name = extractor.detector.weights
        shipped = _SHIPPED / f"{self.name}.safetensors"
        if not shipped.is_file() and not self.name.endswith(".safetensors"):
            raise AbnError(f'{self.name} is no head for the `map` detector. For a DETR, set kind = "detr" beside it.')
        weights = read_weights_file(shipped if shipped.is_file() else self.name)
        self.head = PersonHead(len(weights.get("blank_look", [0])), weights.get("place", torch.zeros(1)).shape[-1])
        load_every_key(self.head, weights, self.name)

    def check_backbone(self, blank_map: Tensor) -> None:
        """On any other backbone's map, its boxes would be noise."""
        look, expected = blank_map.mean(dim=(1, 2))[: len(self.head.blank_look)], self.head.blank_look
        is_same = look.shape == expected.shape and blank_map.shape[-1] == self.head.place.shape[-1]
        if not is_same or F.cosine_similarity(look, expected, dim=0) < _SAME_BACKBONE_COSINE:
            raise AbnError(
                f'The detector {self.name} reads the map of another backbone. Use base = "detr" with yours, or set '
                "detector = false under [extractor]."
            )

    def forward(self, feature_map: Tensor) -> dict[str, Tensor]:
        middle_pass = feature_map[:, int(feature_map.shape[1]) // 2]
        appearance = middle_pass[:, : len(self.head.blank_look)].to(self.head.place.dtype)
        boxes, logits = self.head(appearance)
        boxes, scores = best_after_nms(boxes.clamp(0, 1), logits.sigmoid(), int(logits.shape[1]), _NMS_IOU)
        return {"boxes": boxes, "box_scores": scores}
