"""One object for everything, on paths, file objects and frames."""

import gc
import io
import json

import numpy as np
import pytest
from PIL import Image

from abn_client import AnnotationError, Model, ModelError, OutputError, UsageError, VideoError
from abn_client.video.reader import open_video
from abn_core.formats.annotations import read_annotations
from support.helpers import CLIP_ACTIONS, run, saved, table


@pytest.fixture(scope="module")
def result(model, clip):
    return model.infer(clip)


def test_a_file_object_frames_and_a_folder_of_frames_give_what_the_file_does(model, repository, dataset, tmp_path):
    path = dataset / "videos/video1.mp4"
    expected = table(model.infer(path, top_k=1))
    with open_video(path) as video:
        frames = np.stack([each.frame.to_ndarray(format="rgb24") for each in video.frames()])
    for name, suffix in (("a.b", "png"), ("c", "jpg")):
        (tmp_path / name).mkdir()
        for index, image in enumerate(frames):
            Image.fromarray(image).save(tmp_path / name / f"img_{index + 1}.{suffix}", quality=95)
    for video in (io.BytesIO(path.read_bytes()), frames, iter(frames), tmp_path / "a.b"):
        np.testing.assert_allclose(table(model.infer(video, top_k=1, frames_per_second=10)), expected, atol=0.05)
    arguments = ("abn-client", "infer", tmp_path, "--repository", repository, "--format", "json")
    assert "Give --frame-rate" in run(*arguments, status=2).stderr
    found = json.loads(run(*arguments, "--frame-rate", 10).stdout)["results"]
    np.testing.assert_allclose([found[name][0]["segment"] for name in ("a.b", "c")], expected[[0, 0], :2], atol=0.21)
    (tmp_path / "c/img_7.jpg").unlink()
    with pytest.raises(VideoError, match=r"after img_6\.jpg"):
        model.infer(tmp_path / "c", frames_per_second=10)


def test_frames_stay_on_disk_only_while_their_result_lives(model):
    result = model.infer(np.zeros((20, 32, 48), np.uint8), frames_per_second=10)
    assert (result.duration_seconds, result._repr_html_().startswith("<iframe sandbox")) == (2, True)
    path = result.path
    del result
    gc.collect()
    assert not path.parent.exists()


def test_errors_have_types_and_name_arguments(model, clip, dataset, result, tmp_path):
    notes = saved(tmp_path, "my notes", "notes.json")
    unclear = saved(tmp_path, "video,start,end,what\nvideo1,1,2,run")
    for call, kind, message in (
        (lambda: model.infer(7), UsageError, "a path, a binary file object"),
        (lambda: model.infer(np.zeros((4, 8, 8, 3), np.uint8)), UsageError, "`frames_per_second`"),
        (lambda: model.infer(np.zeros((4, 8, 8, 3)), frames_per_second=5), UsageError, "Frame 0 is float64"),
        (lambda: model.infer(clip, labels=["a", "b"], query="c"), UsageError, "`labels` or `query`"),
        (lambda: model.infer(tmp_path / "--a--b.mp4"), VideoError, r"/--a--b\.mp4 does not exist"),
        (lambda: model.score(dataset / "videos", unclear), AnnotationError, "with `columns`"),
        (lambda: model.score(dataset / "videos", notes), AnnotationError, "not valid JSON"),
        (lambda: result.save(notes), OutputError, "did not write it"),
        (lambda: Model(tmp_path), ModelError, "`abn-export --checkpoint MODEL"),
    ):
        with pytest.raises(kind, match=message):
            call()


def test_a_result_saves_itself_gives_rows_and_cuts_clips(model, result, dataset, tmp_path):
    spans = [(row["start"], row["end"]) for row in result.rows()]
    np.testing.assert_allclose(spans, CLIP_ACTIONS, atol=0.5)
    assert len(result.rows(only_events=False)) == 100
    for name, format_name in (("a.csv", None), ("a.eaf", None), ("tasks.json", "label-studio")):
        truth = read_annotations(result.save(tmp_path / name, format_name)).videos["clip"]
        np.testing.assert_allclose(truth.segments, spans, atol=0.051)
    model.infer(dataset / "videos/video0.mp4").save(tmp_path / "a.csv")
    assert list(read_annotations(tmp_path / "a.csv").videos) == ["clip", "video0"]
    assert [path.stat().st_size > 0 for path in result.cut_clips(tmp_path / "clips")] == [True] * 5


def test_one_object_scores_streams_searches_extracts_and_exports(model, result, clip, dataset, tmp_path):
    scores = model.score(dataset / "videos", dataset / "annotations.json", report=tmp_path / "report.html")
    assert (scores["events"]["overall"]["segments"], scores["events"]["overall"]["F1"]["value"]) == (2, 100)
    assert "caveat" not in scores
    assert "7 of 9" in model.score(dataset / "videos", dataset / "annotations.json", subset="all")["caveat"]
    assert sum(line["event"] == "proposal" for line in model.stream(clip)) == 5
    assert model.search(clip, "a square")[0].proposals[0].label == "a square"
    assert [each.name for each in model.extract(clip, tmp_path / "features").iterdir()] == ["clip.safetensors"]
    with Model(model.export(tmp_path / "repository")) as exported:
        assert exported.infer(clip).events == result.events
