"""Backbones from timm and transformers, on seeded weights in their publishers' formats."""

import json

import pytest
import safetensors.torch
import timm
import torch
import transformers

from abn_core.errors import ModelError
from abn_core.formats.features import FeatureSource
from abn_core.model.stage_modules import load_stages
from abn_core.presets import extractor_only
from support.helpers import extract_with

LAYERS = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 224, "patch_size": 14}


def saved_timm(folder, name):
    model = timm.create_model(name)
    folder.mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "pretrained_cfg": model.pretrained_cfg}))


def saved_transformers(folder, model):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def recipe(folder, kind):
    backbone = f'{{ kind = "{kind}", weights = "model" }}'
    (folder / "recipe.toml").write_text(f"[extractor]\nbackbone = {backbone}\ndetector = false\n")
    return folder / "recipe.toml"


MODELS = {
    "timm-convolutions": lambda folder: saved_timm(folder, "test_resnet"),
    "timm-tokens": lambda folder: saved_timm(folder, "test_vit"),
    "transformers-registers": lambda folder: saved_transformers(
        folder, transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**LAYERS))
    ),
    "transformers-classifier": lambda folder: saved_transformers(
        folder, transformers.ViTForImageClassification(transformers.ViTConfig(intermediate_size=24, **LAYERS))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_exports_and_extracts(name, dataset, tmp_path):
    torch.manual_seed(0)
    MODELS[name](tmp_path / "model")
    folder = extract_with(recipe(tmp_path, name.partition("-")[0]), dataset / "videos/video1.mp4", tmp_path)
    environment = FeatureSource(folder / "video1.safetensors").read()["environment"]
    assert len(environment) == 80
    assert environment[:, :-24].std(axis=0, dtype=float).max() > 0


def test_what_is_no_image_model_is_refused(tmp_path):
    saved_transformers(tmp_path / "model", transformers.BertModel(transformers.BertConfig(vocab_size=9, **LAYERS)))
    for kind, cause in (("transformers", "gives no feature map"), ("timm", "timm cannot load")):
        with pytest.raises(ModelError, match=cause):
            load_stages(extractor_only(str(recipe(tmp_path, kind))), None)
