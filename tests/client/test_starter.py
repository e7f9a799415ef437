"""The shipped model, on the real pretrained weights. The first run downloads and exports them."""

import itertools
import json

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

from abn_client import Model
from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.engines.onnx_runtime import OnnxEngine
from abn_core.engines.openvino import OpenVinoEngine
from abn_core.formats.plans import installed
from abn_core.formats.repository import Repository
from abn_core.proposals.segments import temporal_iou
from abn_export.cache import cached_repository
from abn_export.plans import RTX_ENGINE_FILE
from abn_export.triton.configs import config_text, model_configs
from abn_export.triton.server import serving
from support.footage import write_video
from support.helpers import ROOT, assert_same_proposals, run, slow, table


@pytest.fixture(scope="module")
def starter():
    with Model() as model:
        yield model


@pytest.fixture(scope="module")
def starter_server():
    with serving(cached_repository()) as server:
        yield server


def portrait_video(path, visit_seconds, seconds=8):
    """A grainy wall, and a photographed person who crosses it during `visit_seconds`."""
    random = np.random.default_rng(0)
    person = np.asarray(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((170, 200)))
    wall = np.asarray(Image.fromarray(random.integers(90, 170, (6, 8, 3), np.uint8)).resize((320, 240)))

    def frames():
        for index in range(10 * seconds):
            image = wall + random.integers(0, 5, wall.shape, np.uint8)
            if visit_seconds[0] <= index / 10 < visit_seconds[1]:
                left = round(150 * (index / 10 - visit_seconds[0]) / (visit_seconds[1] - visit_seconds[0]))
                image[40:, left : left + 170] = person
            yield index / 10, image

    return write_video(path, frames(), rate=10)


def test_a_visit_is_found_and_named_embedded_and_through_triton(starter, starter_server, tmp_path):
    video, labels = portrait_video(tmp_path / "visit.mp4", (2, 5)), ["a person in uniform", "a dog", "an empty wall"]
    result = starter.infer(video, labels=labels, top_k=10)
    best = result.proposals[0]
    assert (best.start_seconds, best.end_seconds) == pytest.approx((2, 5), abs=0.5)
    assert (best.label, best in result.highlights()) == (labels[0], True)
    assert result.agents.attention[35].sum() == pytest.approx(1)
    done = run("abn-client", "infer", video, "--url", starter_server.url(), "--query", labels[0], "--format", "json")
    assert json.loads(done.stdout)["results"]["visit"][0]["segment"] == pytest.approx([2, 5], abs=0.5)


def test_a_stream_gives_what_infer_gives(starter, tmp_path):
    video = portrait_video(tmp_path / "visit.mp4", (7, 10), seconds=18)
    lines = [
        each for each in starter.stream(video, max_window_seconds=10, min_score=0.3) if each["event"] == "proposal"
    ]
    events = starter.infer(video, max_window_seconds=10, min_score=0.3).events
    expected = [(each.start_seconds, each.end_seconds, each.score) for each in events]
    assert expected
    np.testing.assert_allclose([(*each["segment"], each["score"]) for each in lines], expected, atol=1e-3)


@slow
def test_the_starter_fine_tunes_on_a_few_videos(tmp_path):
    (tmp_path / "videos").mkdir()
    visits = {"a": (1, 3), "b": (3, 5), "c": (2, 4)}
    for name, visit in visits.items():
        portrait_video(tmp_path / f"videos/{name}.mp4", visit, seconds=6)
    rows = [f"{name},{start},{end},visit" for name, (start, end) in visits.items()]
    (tmp_path / "labels.csv").write_text("\n".join(["video,start,end,label", *rows]))
    data = ("--features", "features", "--annotations", "labels.csv")
    run("abn-client", "extract", "videos", "--output", "features", cwd=tmp_path)
    run("abn-train", "fit", *data, "--from", "starter", "--epochs", 2, "--output", "tuned", cwd=tmp_path)
    done = run("abn-train", "predict", "--checkpoint", "tuned", *data, "--subset", "all", cwd=tmp_path)
    for name, visit in visits.items():
        best = json.loads(done.stdout)["results"][name][0]
        assert (best["segment"], best["label"]) == (pytest.approx(visit, abs=0.5), "visit")


def test_an_empty_room_and_a_black_video_show_nothing_confident(starter, tmp_path):
    black = write_video(tmp_path / "black.mp4", ((each, np.zeros((48, 64, 3), np.uint8)) for each in range(60)), rate=1)
    for video in (black, portrait_video(tmp_path / "empty.mp4", (0, 0), seconds=6)):
        assert starter.infer(video).highlights() == []


@slow
def test_real_footage_gives_the_same_everywhere_and_depends_on_content(starter, starter_server, shared, tmp_path):
    with open_video(shared / "data/visitors/videos/visitors.mp4") as video:
        shown = itertools.takewhile(lambda each: each.start_seconds < 30, video.frames())
        frames = [(each.start_seconds, each.frame.to_ndarray(format="rgb24")) for each in shown]
    first = write_video(tmp_path / "first.mp4", frames, rate=1000)
    embedded = starter.infer(first, top_k=20)
    for protocol in ("grpc", "http"):
        with Model(url=starter_server.url(protocol)) as remote:
            assert_same_proposals(remote.infer(first, top_k=20), embedded)
    assert temporal_iou(table(embedded)[:5, :2], np.array([[6.1, 19.7]])).max() > 0.8  # beside its coming and going
    frozen = write_video(tmp_path / "frozen.mp4", ((seconds, frames[0][1]) for seconds, _ in frames), rate=1000)
    assert starter.infer(frozen).highlights() == []


@slow
def test_fp16_compiles_and_every_precision_agrees_on_real_frames(request, tmp_path):
    done = run("abn-export", "--trt", "fp16", "--output", tmp_path / "fp16")
    half, full = Repository.open(tmp_path / "fp16"), cached_repository()
    for stage in half.manifest.stages:
        assert f"{stage} (fp" in done.stderr
        if installed("tensorrt_rtx") and "No plan was built" in done.stderr:
            assert (half.folder(stage) / RTX_ENGINE_FILE).stat().st_size > half.graph(stage).stat().st_size / 4
    sampler, groups = SnippetSampler(full.manifest.config.extractor), []
    for name in ("falls/videos/fall-01-cam0.mp4", "sports/videos/v_BasketballDunk_g01_c01.mp4"):
        with open_video(request.getfixturevalue("shared") / "data" / name) as video:
            groups.append(list(sampler.groups(video.frames()))[1].inputs)
    answers = []
    for engine in (OnnxEngine(full), OnnxEngine(half), OpenVinoEngine(full)):
        answers.append(tensors := {name: np.stack([each[name] for each in groups]) for name in groups[0]})
        for stage in full.manifest.route("snippets"):
            tensors |= engine.run_stage(stage.name, {each.name: tensors[each.name] for each in stage.inputs})
    for name in ("feature_map", "embedding", "environment", "feature"):
        exact, *reduced = (each[name].reshape(-1, np.prod(each[name].shape[2:])) for each in answers)
        for precision, ours in zip(("fp16", "bf16"), reduced, strict=True):
            cosines = (ours * exact).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)
            print(f"{name} in {precision}: lowest cosine {cosines.min():.6f}")
            assert cosines.min() >= 0.999, (name, precision)


def test_the_committed_configs_are_current():
    committed = {path.parent.name: path.read_text() for path in (ROOT / "model_repository").glob("*/config.pbtxt")}
    manifest = cached_repository().manifest.changed(tensorrt=False)
    assert committed == {name: config_text(config) for name, config in model_configs(manifest).items()}, (
        "run abn-export"
    )


def test_the_documented_tensors_are_current():
    page = (ROOT / "docs/serving.md").read_text()
    for stage in cached_repository().manifest.stages.values():
        inputs, outputs = (
            ", ".join(f"`{each.name}` {list(each.shape)}" for each in side) for side in (stage.inputs, stage.outputs)
        )
        assert f"| `abn_{stage.name}` | {inputs} | {outputs} |" in page


@pytest.mark.parametrize("page", ["python.md", "operating.md"])
def test_the_examples_in_the_docs_run(page, starter_server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    portrait_video(tmp_path / "video.mp4", (0.6, 1.6), seconds=2)
    blocks, names = (
        [each.partition("```")[0] for each in (ROOT / "docs" / page).read_text().split("```python\n")[1:]],
        {},
    )
    assert blocks
    for block in blocks:
        exec(block.replace("localhost:8001", f"127.0.0.1:{starter_server.ports.grpc}"), names)
        assert capsys.readouterr().out
