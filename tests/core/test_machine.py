"""What the process may use, and what its engines do with it."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_core.engines import choose_engine, engine_class
from abn_core.engines.parity import TOLERANCES
from abn_core.engines.sample_inputs import sample_inputs
from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.support.atomic import write_bytes, write_text
from abn_core.support.cache_folder import cache_entry
from abn_core.support.folders import fitted_path
from abn_core.support.hardware import gpu_name, usable_cores
from support.helpers import saved


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(own, files, cores, tmp_path, monkeypatch):
    for name, text in files.items():
        write_text(tmp_path / name, text)
    monkeypatch.setattr("abn_core.support.hardware._CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("abn_core.support.hardware._OWN_CGROUPS", saved(tmp_path, own, "cgroup"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert usable_cores() == cores
    monkeypatch.setenv("ABN_CORES", "2")
    assert usable_cores() == min(2, cores)


def test_a_gpu_that_cuda_cannot_use_is_announced_and_never_on_standard_output(repository, monkeypatch, capfd, caplog):
    if gpu_name():
        pytest.skip("needs a machine on which CUDA does not load")
    monkeypatch.setattr("abn_core.engines.gpu_name", lambda: "Old GPU")
    assert choose_engine(Repository.open(repository), "onnx") == ("onnx", False)
    assert "Old GPU cannot be used, so this runs on the CPU (ONNX Runtime: " in caplog.text
    assert capfd.readouterr().out == ""
    with pytest.raises(AbnError, match="--runner tensorrt cannot run"):
        choose_engine(Repository.open(repository), "tensorrt")


def test_openvino_sends_no_telemetry_and_keeps_to_fp32_where_bf16_is_out_of_tolerance(
    repository, tmp_path, monkeypatch
):
    pytest.importorskip("openvino_telemetry")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    monkeypatch.setenv("ABN_CACHE", str(tmp_path))
    monkeypatch.setitem(TOLERANCES, "bf16", 1e-9)
    opened = Repository.open(repository)
    inputs = sample_inputs(opened.manifest.stages["backbone"], 3, {})
    found, expected = (engine_class(name)(opened).run_stage("backbone", inputs) for name in ("openvino", "onnx"))
    np.testing.assert_allclose(found["feature_map"], expected["feature_map"], atol=1e-3)
    from openvino_telemetry import Telemetry

    assert Telemetry.opted_out_by_env()


def test_the_cache_keeps_what_was_used_last(tmp_path):
    def is_ready(name):
        with cache_entry(tmp_path / name, "key", limit_bytes=1500) as ready:
            if not ready:
                write_bytes(tmp_path / name / "content", bytes(1000))
        time.sleep(0.02)
        return ready

    assert [is_ready(name) for name in "abacab"] == [False, False, True, False, True, False]


@given(st.text(st.characters(categories=["L"]), min_size=1, max_size=120), st.sampled_from([".vtt", ".safetensors"]))
def test_any_name_fits_a_disk_and_stays_its_own(key, ending):
    names = [fitted_path(Path("out"), f"day/{key * 3}{last}", ending) for last in "ab"]
    assert names[0] != names[1]
    assert all(
        len(os.fsencode(each.name)) <= 255 and each.suffix == ending and each.parent == Path("out/day")
        for each in names
    )
