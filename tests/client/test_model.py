"""The Python API."""

import gc
import shutil
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from abn_client import Model
from abn_client.pipeline.whole_video import Request
from abn_client.result import Result
from abn_core.errors import AbnError
from abn_core.formats.checkpoint import SPLIT_FILE, Split, read_config
from abn_core.proposals.events import Strictness
from abn_core.proposals.windows import Timeline
from abn_core.support.atomic import write_text
from abn_export.build.exporter import ExportOptions, export_repository
from support.helpers import CLIP_ACTIONS, assert_same_proposals, table


def test_several_videos_at_once_give_what_each_gives_alone(model, videos):
    paths = sorted(videos.iterdir())
    assert list(model.infer_many(videos, top_k=5)) == [model.infer(path, top_k=5) for path in paths]


def test_a_batch_that_several_videos_fill_gives_each_its_own_answer(repository, videos):
    with Model(repository, runner="onnx") as model:
        expected, runner = list(model.infer_many(videos, top_k=3)), model.pipeline.runner
        runner.merges_requests, sizes, execute = True, [], runner._execute  # as on a GPU

        def counted(route, inputs, outputs):
            sizes.append(len(inputs.get("frames", ())))
            time.sleep(0.02)
            return execute(route, inputs, outputs)

        runner._execute = counted
        for found, alone in zip(model.infer_many(videos, top_k=3), expected, strict=True):
            assert_same_proposals(found, alone)
    assert max(sizes) > runner.batch_groups


def test_an_unclosed_model_is_freed(repository, clip):
    model = Model(repository)
    model.infer(clip)
    runner, threads = weakref.ref(model.pipeline.runner), list(model.pipeline.runner._threads)
    del model
    gc.collect()
    assert (runner(), any(each.is_alive() for each in threads)) == (None, False)


def test_a_long_video_loses_no_confident_segment(model):
    pipeline, random = model.pipeline, np.random.default_rng(0)
    width = pipeline.manifest.stages["boundary"].inputs[0].shape[1]
    features = random.normal(size=(1000, width)).repeat(10, axis=0).astype(np.float32)
    timeline, labels = Timeline(10_000, 5, 2000), pipeline.labeller.choose(None)

    def found(request):
        return pipeline._result(Path(), {"feature": features}, timeline, request, labels).proposals

    ranked = found(Request(top_k=600))
    events = Result(Path(), 2000, ranked, ranked[249].score, "").events
    assert len(events) > 100
    assert set(found(Request(strictness=Strictness(ranked[249].score)))) == set(events)
    assert found(Request(strictness=Strictness(1))) == ranked[:100]


def test_a_rescaled_model_refuses_a_video_too_long_for_it_unless_given_a_window(checkpoint, clip, tmp_path):
    rescaled = read_config(checkpoint).changed(network={"time_axis": {"kind": "rescaled"}})
    write_text(shutil.copytree(checkpoint, tmp_path / "model") / "config.json", rescaled.model_dump_json())
    write_text(tmp_path / "model" / SPLIT_FILE, Split(training={}, median_action_seconds=1).model_dump_json())
    with Model(export_repository(tmp_path / "model", tmp_path / "repository", ExportOptions()).root) as model:
        with pytest.raises(AbnError, match=r"lasts 40 s.*`max_window_seconds`"):
            model.infer(clip)
        found = table(model.infer(clip, max_window_seconds=4.8, top_k=5))[:, :2]
    np.testing.assert_allclose(sorted(found.tolist()), CLIP_ACTIONS, atol=0.7)
