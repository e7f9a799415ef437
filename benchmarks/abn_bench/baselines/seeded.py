"""The default model at its real size, with seeded weights, for a machine that cannot reach the published ones."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

from abn_core.formats.checkpoint import STARTER, read_config
from abn_core.model.extractors.backbone import BackboneStage
from abn_core.model.extractors.map_detector import PersonHead
from abn_core.model.network import load_network, save_checkpoint
from abn_core.stages import frame_shapes
from abn_core.training.starter.persons import save_person_head


@torch.no_grad()
def seeded_checkpoint(folder: Path) -> Path:
    torch.manual_seed(0)
    backbone, persons = folder / "xclip", folder / "persons.safetensors"
    transformers.XCLIPModel(transformers.XCLIPConfig()).save_pretrained(backbone)
    Tokenizer(models.WordLevel({"word": 1}, unk_token="word")).save(str(backbone / "tokenizer.json"))
    changes = {"backbone": {"weights": str(backbone), "revision": None}, "detector": {"weights": str(persons)}}
    config = read_config(STARTER).changed(extractor=changes)
    assert config.extractor
    blank_frames = torch.zeros(1, *frame_shapes(config.extractor)["frames"], dtype=torch.uint8)
    blank_map = BackboneStage(config.extractor).eval()(blank_frames)["feature_map"][0, 0]
    head = PersonHead(len(blank_map), blank_map.shape[-1])
    head.blank_look.copy_(blank_map.mean(dim=(1, 2)))
    save_person_head(head, persons)
    save_checkpoint(load_network(STARTER), config, folder / "checkpoint")
    return folder / "checkpoint"
