"""DETR and its successors, for people."""

import torch
from torch import Tensor, nn

from abn_core.config import ExtractorConfig
from abn_core.errors import AbnError
from abn_core.model.extractors.pixels import IMAGENET_MEAN, IMAGENET_STD, normalised
from abn_core.model.weights import from_hub

# These were trained on pixels in 0..1, without ImageNet's mean and deviation.
_UNNORMALISED_FAMILIES = ("rt_detr", "rt_detr_v2", "d_fine")


class Detr(nn.Module):
    def __init__(self, extractor: ExtractorConfig) -> None:
        super().__init__()
        from transformers import AutoModelForObjectDetection

        config = extractor.detector
        assert config
        self.network = from_hub(AutoModelForObjectDetection, config)
        labels = self.network.config.id2label
        people = [index for index, name in labels.items() if name.lower() == "person"]
        if not people:
            raise AbnError(f"{config.weights} has no class named 'person'. Name a detector trained on COCO.")
        self.person, self.classes = int(people[0]), len(labels)
        is_raw = self.network.config.model_type in _UNNORMALISED_FAMILIES
        self.mean, self.std = ((0.0,) * 3, (1.0,) * 3) if is_raw else (IMAGENET_MEAN, IMAGENET_STD)

    def forward(self, detector_frame: Tensor) -> dict[str, Tensor]:
        found = self.network(pixel_values=normalised(detector_frame, self.mean, self.std, self))
        logits, boxes = found.logits.float(), found.pred_boxes.float()
        # DETR has a "no object" class and a softmax; its successors score each class alone.
        scores = logits.softmax(dim=-1) if int(logits.shape[-1]) > self.classes else logits.sigmoid()
        centre, half = boxes[..., :2], boxes[..., 2:] / 2
        corners = torch.cat([centre - half, centre + half], dim=-1).clamp(0, 1)
        return {"boxes": corners, "box_scores": scores[..., self.person]}
