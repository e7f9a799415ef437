"""That reports are complete and consistent. Speed itself is never asserted in a test."""

import json
import shutil

import numpy as np
import pytest

from abn_bench.baselines.seeded import seeded_checkpoint
from abn_bench.report.measurements import Measurement, Report
from abn_core.formats.checkpoint import read_config
from abn_core.model.network import load_network
from abn_core.model.stage_modules import load_stages
from abn_export.cache import cached_repository
from support.helpers import run, slow


@slow
def test_a_report_on_the_users_own_model_video_and_server(repository, server, dataset, tmp_path):
    shutil.copytree(dataset, tmp_path / "data/room")
    common = (
        "run",
        dataset / "videos/video1.mp4",
        "--repository",
        repository,
        "--output",
        tmp_path / "report",
        "--repeats",
        1,
    )
    local = [each for name in ("video", "stages", "recall", "length") for each in ("--suite", name)]
    run("abn-bench", *common, *local, "--data", tmp_path / "data", "--long-minutes", 0.2)
    run("abn-bench", *common, "--url", server.url(), "--suite", "triton", "--suite", "soak", "--soak-minutes", 0.02)
    report = Report.read(tmp_path / "report")
    assert list(report.suites) == ["video", "stages", "recall", "length", "triton", "soak"]
    video = {each.name: each for each in report.suites["video"].measurements}
    assert set(video) == {"default", "ONNX Runtime", "eager PyTorch"}
    assert all(each.throughput == pytest.approx(8000 / each.p50_ms) for each in video.values())  # 8 s of video
    assert set(report.suites["triton"].measurements[0].split_seconds) == {
        "decoding",
        "transfer",
        "queueing",
        "compute",
        "post-processing",
    }
    figures = {each.name: each.value for suite in report.suites.values() for each in suite.figures}
    assert figures["Mean, default"] > figures["Mean, blind pyramid"]
    assert (figures["Results failed"], figures["Results crossed"]) == (0, 0)
    assert (tmp_path / "report/report.html").read_text().count("data:image/png") == 4

    doubled = json.loads((tmp_path / "report/report.json").read_text())
    doubled["suites"]["video"]["measurements"][0]["throughput"] *= 2
    (tmp_path / "doubled.json").write_text(json.dumps(doubled))
    assert run("abn-bench", "compare", tmp_path / "report", tmp_path / "doubled.json").stdout.count("(+100%)") == 1


def test_a_measurement_gives_percentiles_and_throughput():
    found = Measurement.of("a", np.arange(101) / 100, work=3, unit="a second")
    assert (found.p50_ms, found.p95_ms, found.p99_ms, found.throughput) == pytest.approx((500, 950, 990, 6))
    assert Measurement.of("a", [2, 2], work=3, unit="a second", wall_seconds=2).throughput == 3


def test_the_gpu_suite_checks_every_engine_that_is_here(repository, dataset, tmp_path):
    options = ("--repository", repository, "--suite", "gpu", "--repeats", 1, "--output", tmp_path)
    run("abn-bench", "run", dataset / "videos/video1.mp4", *options)
    cosines = {
        each.name.partition(" on ")[0]: each.value
        for each in Report.read(tmp_path).suites["gpu"].figures
        if "cosine" in each.name
    }
    assert {"OpenVINO", "ONNX Runtime", "PyTorch"} <= cosines.keys()
    assert min(cosines.values()) > 99.9


@slow
def test_the_seeded_model_has_the_tensors_of_the_default_one(tmp_path):
    checkpoint = seeded_checkpoint(tmp_path)
    stages = load_stages(read_config(checkpoint), load_network(checkpoint))
    assert {name: stage.spec for name, stage in stages.items()} == cached_repository().manifest.stages
