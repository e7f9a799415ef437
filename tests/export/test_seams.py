"""A backbone and a head that the product knows only from its tables."""

import json
import shutil

import numpy as np
import tomli_w

from abn_core.parts import BACKBONES, HEADS, BackboneEntry
from abn_core.training.fit import fit
from abn_core.training.splitting import FitOptions
from abn_export.build.exporter import ExportOptions, export_repository
from abn_export.triton.server import serving
from support.helpers import CLIP_ACTIONS, ROOT, extract_with, run, saved

TABLE_LINES = """
BACKBONES["toy"] = BackboneEntry("abn_core.toy_parts:ToyBackbone")
HEADS["toy"] = "abn_core.toy_parts:ToyHead"
"""
RECIPE = {
    "fusion": False,
    "extractor": {"sampling": {}, "backbone": {"kind": "toy", "weights": "none", "frame_pixels": 32}},
    "boundary": {"kind": "toy", "window_steps": 40, "max_duration_steps": 20, "bar": 0.5},
    "time_axis": {"kind": "windows"},
    "training": {"epochs": 40, "learning_rate": 0.2},
}


def test_a_toy_backbone_and_head_train_export_and_serve(dataset, clip, tmp_path, monkeypatch):
    # Other processes get a copy of the package with the new file and its lines. Triton's look in their folder.
    package = shutil.copytree(ROOT / "abn_core", tmp_path / "abn_core")
    shutil.copy(ROOT / "tests/support/toy_parts.py", package)
    saved(package, (package / "parts.py").read_text() + TABLE_LINES, "parts.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKBONES, "toy", BackboneEntry("support.toy_parts:ToyBackbone"))
    monkeypatch.setitem(HEADS, "toy", "support.toy_parts:ToyHead")
    recipe = saved(tmp_path, tomli_w.dumps({"base": "bmn"} | RECIPE), "toy.toml")
    features = extract_with(recipe, dataset / "videos", tmp_path)
    fit(features, dataset / "annotations.json", tmp_path / "checkpoint", FitOptions(str(recipe)))
    repository = export_repository(tmp_path / "checkpoint", tmp_path / "repository", ExportOptions())
    with serving(repository) as server:
        done = run("abn-client", "infer", clip, "--url", server.url(), "--format", "json", "--top-k", 5)
    found = sorted(row["segment"] for row in json.loads(done.stdout)["results"]["clip"])
    np.testing.assert_allclose(found, CLIP_ACTIONS, atol=0.35)
