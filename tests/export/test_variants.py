"""Every variant through extract, fit, export, parity and inference; with slow tests, Triton and TensorRT too."""

import json
import shutil

import numpy as np
import pytest
import tomli_w

from abn_client import Model
from abn_core.formats.annotations import read_annotations
from abn_core.formats.plans import installed
from abn_core.training.fit import fit
from abn_core.training.splitting import FitOptions
from abn_export.build.exporter import ExportOptions, export_repository
from abn_export.plans import build_engine
from abn_export.triton.server import serving
from support.helpers import RUNS_SLOW_TESTS, extract_with, predicted, run, table
from support.tiny_models import DEPTHS, RCNN

XCLIP = {"kind": "xclip", "weights": "xclip", "frame_pixels": 64}
DETR = {"kind": "detr", "weights": "detr", "height_pixels": 64, "width_pixels": 64}
RESNET = {"frame_pixels": 64, "stage_depths": DEPTHS, "stem_width": 8}
SLOWONLY = {"backbone": RESNET | {"weights": "slowonly.pyth"}, "detector": DETR, "sampling": {"frames": 2}}
NARROW = {"projected_width": 16, "feedforward_width": 8}
VARIANTS = {
    "auto": {"base": "tiny.toml"},
    "key frames, persons from the map": {"base": "key-frames.toml", "extractor": {}},
    "environment-only": {"base": "tiny.toml", "fusion": {"agents": False}},
    "agent-only": {"base": "tiny.toml", "fusion": {"environment": False}},
    "aoe": {"base": "tiny.toml", "fusion": {"objects": True, "attention": "adaptive"}},
    "bmn": {"base": "bmn", "extractor": {"sampling": {}, "backbone": XCLIP | {"encoded_frames": 2}}},
    "abn-activitynet, Faster R-CNN": {
        "base": "abn-activitynet",
        "extractor": SLOWONLY | {"detector": RCNN | {"weights": "rcnn.pth"}},
    },
    "abn-thumos, Table I": {
        "base": "abn-thumos",
        "extractor": SLOWONLY,
        "fusion": NARROW,
        "boundary": {"kind": "paper"},
    },
    "aoe-activitynet, CLIP": {
        "base": "aoe-activitynet",
        "extractor": SLOWONLY | {"clip": {"weights": "clip"}},
        "fusion": NARROW,
    },
    "aoe-thumos, own words": {
        "base": "aoe-thumos",
        "vocabulary": "words.txt",
        "extractor": SLOWONLY | {"clip": {"weights": "clip"}},
        "fusion": NARROW,
    },
    "slowfast, conditional DETR": {
        "base": "slowfast",
        "extractor": {
            "backbone": RESNET | {"weights": "slowfast.pyth"},
            "detector": DETR | {"weights": "conditional-detr"},
            "sampling": {"frames": 4},
        },
    },
    "two-stream": {
        "base": "two-stream",
        "extractor": {"backbone": RESNET | {"weights": "two-stream.pt"}, "detector": DETR, "sampling": {"frames": 3}},
    },
}
SMALL = {
    "window_steps": 16,
    "max_duration_steps": 12,
    "temporal_width": 8,
    "matching_width": 8,
    "map_width": 4,
    "bins": 4,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, pretrained, dataset, features, tmp_path):
    tables, recipe = VARIANTS[name], pretrained / f"{tmp_path.name}.toml"
    (pretrained / "words.txt").write_text("ball\ndoor\nsquare\n")
    small = {"boundary": SMALL | tables.get("boundary", {}), "training": {"epochs": 1, "stretch": 1.0}}
    recipe.write_text(tomli_w.dumps(tables | small))
    annotations = dataset / "annotations.json"
    if "extractor" in tables:
        for index in (0, 1, 7):
            (tmp_path / "videos").mkdir(exist_ok=True)
            shutil.copy(dataset / "videos" / f"video{index}.mp4", tmp_path / "videos")
        features = extract_with(recipe, tmp_path / "videos", tmp_path)
    fit(features, annotations, tmp_path / "checkpoint", FitOptions(str(recipe)))
    repository = export_repository(tmp_path / "checkpoint", tmp_path / "repository", ExportOptions())
    video = dataset / "videos/video7.mp4"
    with Model(repository.root) as model:
        embedded = model.infer(video, top_k=5)
    stored = predicted(tmp_path / "checkpoint", features, annotations, 5)
    np.testing.assert_allclose(stored["video7"].scores, table(embedded)[:, 2], atol=2e-3)
    # A network that ignored its input would pass the line above.
    other = predicted(tmp_path / "checkpoint", features, annotations, 5, "training")["video0"]
    assert np.abs(other.scores - stored["video7"].scores).max() > 0
    if not RUNS_SLOW_TESTS:
        return
    with serving(repository) as server, Model(url=server.url()) as model:
        np.testing.assert_allclose(table(model.infer(video, top_k=5))[:, 2], table(embedded)[:, 2], atol=1e-4)
    if rtx := installed("tensorrt_rtx"):
        for stage, spec in repository.manifest.stages.items():
            assert len(build_engine(rtx, repository.graph(stage), spec, None)) > 1000


@pytest.mark.parametrize("form", ["npy", "csv", "authors"])
def test_outside_features_train_and_serve(form, dataset, tmp_path):
    annotations, random = read_annotations(dataset / "annotations.json"), np.random.default_rng(0)
    for name, truth in annotations.videos.items():
        seconds = (np.arange(24) + 0.5) / 3
        is_action = ((truth.segments[:, :1] <= seconds) & (seconds < truth.segments[:, 1:])).any(axis=0)
        values = (random.normal(size=(24, 8)) + 3 * is_action[:, None]).astype(np.float32)
        if form == "authors":
            streams = {
                "env": values[:, None].tolist(),
                "agent": [[row.tolist()] * (i % 3) * (name != "video1") for i, row in enumerate(values)],
            }
            streams["obj"] = [[row[:4].tolist()] * 2 for row in values]
            for stream, snippets in streams.items():
                (folder := tmp_path / "features" / stream).mkdir(parents=True, exist_ok=True)
                (folder / f"v_{name}.json").write_text(
                    json.dumps({"video_features": [{"segment": [0, 1], "features": each} for each in snippets]})
                )
            continue
        (tmp_path / "features").mkdir(exist_ok=True)
        if form == "npy":
            np.save(tmp_path / "features" / f"v_{name}.npy", values)
        else:
            np.savetxt(
                tmp_path / "features" / f"v_{name}.csv",
                values,
                delimiter=",",
                header=",".join(f"f{i}" for i in range(8)),
                comments="",
            )
    base = {"npy": "context", "csv": "bmn", "authors": "aoe-thumos"}[form]
    fusion = {"fusion": NARROW} if form == "authors" else {}
    (tmp_path / "recipe.toml").write_text(
        tomli_w.dumps({"base": base, "boundary": SMALL, "training": {"epochs": 1}} | fusion)
    )
    fit(tmp_path / "features", annotations.path, tmp_path / "checkpoint", FitOptions(str(tmp_path / "recipe.toml")))
    repository = export_repository(tmp_path / "checkpoint", tmp_path / "repository", ExportOptions())
    assert "backbone" not in repository.manifest.stages
    expected = predicted(tmp_path / "checkpoint", tmp_path / "features", annotations.path, 3)
    with serving(repository) as server:
        done = run(
            "abn-client", "infer", tmp_path / "features", "--url", server.url(), "--format", "json", "--top-k", 3
        )
    served = json.loads(done.stdout)["results"]["v_video7"]
    np.testing.assert_allclose([each["score"] for each in served], expected["video7"].scores, atol=1e-4)
