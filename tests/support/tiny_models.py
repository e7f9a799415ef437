"""Seeded stand-ins for the pretrained models, saved in their publishers' formats."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, processors

from abn_core.config import BackboneConfig, DetectorConfig, Pretrained
from abn_core.model.extractors.clip import ClipTower
from abn_core.model.extractors.faster_rcnn import torchvision_model
from abn_core.model.extractors.kinetics import SlowFast, SlowOnly
from abn_core.model.extractors.map_detector import PersonHead
from abn_core.model.extractors.two_stream import two_stream_resnets
from abn_core.training.starter.persons import save_person_head

DEPTHS = (1, 1, 1, 1)
RCNN = {"kind": "faster-rcnn", "height_pixels": 96, "width_pixels": 128, "stage_depths": DEPTHS}
RCNN |= {"pyramid_width": 8, "region_proposals": 48}
_LAYERS = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _save_clip(folder, is_xclip):
    words = ["<pad>", "<unknown>", *string.ascii_lowercase, " ", "<start>", "<end>"]
    pairs = [(first, second) for first in string.ascii_lowercase + " " for second in string.ascii_lowercase + " "]
    words[-2:-2] = map("".join, pairs)
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, pairs, unk_token="<unknown>"))
    tokenizer.normalizer = normalizers.Lowercase()
    marks = [("<start>", len(words) - 2), ("<end>", len(words) - 1)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<start> $A <end>", special_tokens=marks)
    text = _LAYERS | {"vocab_size": len(words), "bos_token_id": marks[0][1], "eos_token_id": marks[1][1]}
    vision = _LAYERS | {"image_size": 64, "patch_size": 16}
    if is_xclip:
        vision |= {"mit_hidden_size": 16, "mit_intermediate_size": 16, "mit_num_attention_heads": 2}
        config = transformers.XCLIPConfig(text_config=text, vision_config=vision, projection_dim=16, prompt_layers=1)
    else:
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_detr(folder, config_class):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = config_class(
        backbone_config=backbone, d_model=16, num_queries=8, id2label={0: "N/A", 1: "person"}, init_std=0.3, **sizes
    )
    model = transformers.AutoModelForObjectDetection.from_config(config)
    model.class_labels_classifier.weight.data *= 0.2
    model.class_labels_classifier.bias.data[:2] = torch.tensor([-2.0, 1.5])
    model.save_pretrained(folder)


def save_all(folder):
    torch.manual_seed(0)
    _save_clip(folder / "xclip", is_xclip=True)
    _save_clip(folder / "clip", is_xclip=False)
    _save_detr(folder / "detr", transformers.DetrConfig)
    _save_detr(folder / "conditional-detr", transformers.ConditionalDetrConfig)
    torch.save({"model_state": SlowOnly(DEPTHS, 8).state_dict()}, folder / "slowonly.pyth")
    torch.save({"model_state": SlowFast(DEPTHS, 8).state_dict()}, folder / "slowfast.pyth")
    resnets = BackboneConfig(kind="two-stream", weights="", stage_depths=DEPTHS, stem_width=8)
    torch.save(two_stream_resnets(resnets, frames=3, classes=6).state_dict(), folder / "two-stream.pt")
    rcnn = torchvision_model(DetectorConfig(weights="", **RCNN))
    rcnn.roi_heads.box_predictor.cls_score.bias.data[1] = 5
    torch.save(rcnn.state_dict(), folder / "rcnn.pth")
    (folder / "tiny.toml").write_text(
        """
        base = "detr"
        [extractor]
        backbone = { kind = "xclip", weights = "xclip", frame_pixels = 64, motion = true }
        detector = { kind = "detr", weights = "detr", height_pixels = 64, width_pixels = 64 }
        [fusion]
        projected_width = 16
        feedforward_width = 16
        sketch_width = 8
        [boundary]
        kind = "context"
        window_steps = 24
        max_duration_steps = 24
        temporal_width = 16
        matching_width = 16
        map_width = 8
        bins = 4
        dropout = 0.0
        [time_axis]
        step_seconds = 0.2
        level_ratio = 2
        max_window_seconds = 20
        [training]
        goal = "proposals"
        weight_decay = 0.05
        stretch = 1.3
        epochs = 4
        batch_windows = 8
        learning_rate = 0.01
        channel_dropout = 0.1
        """
    )


@torch.no_grad()
def save_key_frame_recipe(folder):
    """The default extractor's form: a key frame a group, motion for each snippet, and persons from the map."""
    blank_map = ClipTower(Pretrained(weights=str(folder / "xclip")), 1).eval()(torch.zeros(1, 1, 64, 64, 3))[
        "feature_map"
    ][0]
    head = PersonHead(len(blank_map), blank_map.shape[-1])
    head.blank_look.copy_(blank_map.mean(dim=(1, 2)))
    save_person_head(head, folder / "persons.safetensors")
    (folder / "key-frames.toml").write_text(
        """
        base = "tiny.toml"
        [extractor]
        sampling = { snippets_per_second = 10.0 }
        backbone = { every_snippets = 8 }
        detector = { kind = "map", weights = "persons.safetensors" }
        """
    )
