"""A calibrated detection model gives the same events through every interface."""

import csv
import io
import json

import numpy as np
import pytest
import tritonclient.grpc as triton

from abn_client import Model
from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.formats.plans import PLAN_FILE, installed
from abn_core.training.fit import fit
from abn_core.training.splitting import FitOptions
from abn_export.build.exporter import ExportOptions, export_repository
from abn_export.plans import RTX_ENGINE_FILE
from abn_export.triton.server import serving
from support.footage import action_video
from support.helpers import CLIP_ACTIONS, run, saved, slow

RECIPE = """
[fusion]
projected_width = 16
feedforward_width = 16
sketch_width = 8
[boundary]
width = 16
window_steps = 32
[time_axis]
step_seconds = 0.4
[training]
learning_rate = 0.01
"""


@pytest.fixture(scope="module")
def detector(dataset, features, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    recipe = saved(folder, RECIPE, "recipe.toml")
    fit(features, dataset / "annotations.json", folder / "checkpoint", FitOptions(str(recipe)))
    return export_repository(folder / "checkpoint", folder / "repository", ExportOptions())


@pytest.fixture(scope="module")
def result(detector, clip):
    with Model(detector.root) as model:
        return model.infer(clip)


def spans(events):
    return [(each.start_seconds, each.end_seconds) for each in events]


def test_every_interface_lists_the_same_events(detector, result, clip, tmp_path):
    np.testing.assert_allclose(spans(result.events), CLIP_ACTIONS, atol=0.5)
    calm, source = action_video(tmp_path / "calm.mp4", 8, []), ("--checkpoint", detector.root)
    document = json.loads(run("abn-client", "infer", clip, *source, "--format", "json").stdout)
    assert (len(document["results"]["clip"]), document["external_data"]["model"]) == (100, result.fingerprint)
    only = json.loads(run("abn-client", "infer", clip, *source, "--format", "json", "--events").stdout)["results"]
    assert only["clip"] == [row for row in document["results"]["clip"] if row["event"]]
    *rows, blank = csv.DictReader(
        io.StringIO(run("abn-client", "infer", clip, calm, *source, "--format", "csv").stdout)
    )
    assert (blank["video"], blank["start"], blank["end"]) == ("calm", "", "")
    lines = map(json.loads, run("abn-client", "stream", clip, *source).stdout.splitlines())
    for found in (
        sorted(row["segment"] for row in only["clip"]),
        [(float(row["start"]), float(row["end"])) for row in rows],
        [line["segment"] for line in lines if line["event"] == "proposal"],
    ):
        np.testing.assert_allclose(found, spans(result.events), atol=1e-3)


def test_predict_gives_the_scores_that_infer_gives(detector, dataset, features):
    data = ("--features", features, "--annotations", dataset / "annotations.json")
    rows = json.loads(run("abn-train", "predict", "--checkpoint", detector.checkpoint, *data, "--events").stdout)
    with Model(detector.root) as model:
        (event,) = model.infer(dataset / "videos/video7.mp4", recall=0.9).events
    (row,) = rows["results"]["video7"]
    assert (*row["segment"], row["score"]) == pytest.approx((*spans([event])[0], event.score), abs=0.01)


def test_triton_serves_it_and_its_window_takes_steps_of_its_own_length(detector, result, clip):
    with serving(detector) as server, Model(url=server.url()) as remote, open_video(clip) as video:
        np.testing.assert_allclose(spans(remote.infer(clip).events), spans(result.events), atol=0.02)
        groups = [each.inputs for each in SnippetSampler(remote.pipeline.extractor).groups(video.frames())]
        with triton.InferenceServerClient(server.url().removeprefix("grpc://")) as client:
            inputs = []
            for tensor in client.get_model_metadata("abn_window").inputs:
                frames = np.stack([each[tensor.name] for each in groups[: tensor.shape[0]]])
                inputs.append(triton.InferInput(tensor.name, frames.shape, "UINT8").set_data_from_numpy(frames))
            starts = client.infer("abn_window", inputs).as_numpy("start")[0]
    np.testing.assert_allclose(starts[:24], result.curves.start[:24], atol=0.02)


@slow
@pytest.mark.skipif(not installed("tensorrt_rtx"), reason="needs the rtx extra")
def test_it_compiles_in_tensorrt_without_a_plugin(detector, tmp_path):
    compiled = export_repository(detector.checkpoint, tmp_path / "repository", ExportOptions("fp16"))
    engines = (compiled.folder("boundary") / name for name in (RTX_ENGINE_FILE, PLAN_FILE))
    assert any(path.exists() and path.stat().st_size > 10_000 for path in engines)
