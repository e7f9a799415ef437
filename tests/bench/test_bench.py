"""That reports are complete and consistent. Speed itself is never asserted in a test."""

import json
import shutil
import subprocess
import sys

from abn_bench.report.measurements import Report
from support.helpers import ROOT, run, slow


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
    assert all(
        0 < each.p50_ms <= each.p95_ms <= each.p99_ms for suite in report.suites.values() for each in suite.measurements
    )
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


def test_the_gpu_check_needs_only_torch_and_transformers():
    absent = dict.fromkeys(["pydantic", "av", "onnx", "timm", "platformdirs", "webencodings"])
    script = f"import runpy, sys; sys.modules.update({absent}); "
    script += f"runpy.run_path({str(ROOT / 'benchmarks/gpu_check.py')!r}, run_name='__main__')"
    report = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )
    assert report["backbone"]["cosine"] >= 0.999
    assert (report["speed_up"] == "not measured") == (report["device"] == "cpu")
