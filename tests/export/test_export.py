import itertools
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from abn_client import Model
from abn_core.config import NetworkConfig
from abn_core.errors import AbnError
from abn_core.formats.checkpoint import STARTER, read_config
from abn_core.formats.plans import PLAN_FILE, RECORD_FILE, PlanRecord, installed, usable_plans, why_plan_is_unusable
from abn_core.formats.repository import Manifest, Repository
from abn_core.presets import extractor_only
from abn_core.presets.profiles import PROFILES
from abn_core.stages import MeasuredWidths, chain_inputs, declare_stages
from abn_core.support.cache_folder import tree_stamp
from abn_core.support.hardware import gpu_name
from abn_export.build import graphs
from abn_export.build.exporter import ExportOptions, export_repository
from abn_export.triton.configs import model_configs, read_model_config
from abn_export.triton.install import find_triton
from abn_export.triton.server import Ports
from support.helpers import run, table


@pytest.fixture
def copy(repository, tmp_path):
    return shutil.copytree(repository, tmp_path / "repository")


def test_a_graph_that_disagrees_with_pytorch_fails_and_leaves_the_old_repository(copy, other_checkpoint, monkeypatch):
    def faulty_trace(stage, inputs, trace=graphs.trace):
        model = trace(stage, inputs)
        for node in model.graph.node if stage.spec.name == "boundary" else ():
            node.op_type = "Tanh" if node.op_type == "Sigmoid" else node.op_type
        return model

    before = tree_stamp(copy)
    monkeypatch.setattr(graphs, "trace", faulty_trace)
    with pytest.raises(AbnError, match="boundary is out of tolerance"):
        export_repository(other_checkpoint, copy, ExportOptions())
    assert (tree_stamp(copy), list(copy.parent.iterdir())) == (before, [copy])


def test_a_killed_export_leaves_the_old_repository_and_users_files_survive_a_new_one(copy, other_checkpoint):
    (copy / "notes.txt").write_text("mine")
    before, fingerprint = tree_stamp(copy), Repository.open(copy).manifest.fingerprint
    arguments = [sys.executable, "-m", "abn_export", "--checkpoint", other_checkpoint, "--output", copy]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert "allowed 0.001" in next(line for line in process.stderr if line.startswith("detector"))
        process.kill()
    assert tree_stamp(copy) == before
    copy.rename(copy.with_name(".repository.abn-previous"))  # as a kill between the swap's two renames leaves it
    assert Repository.open(copy).manifest.fingerprint == fingerprint
    assert export_repository(other_checkpoint, copy, ExportOptions()).manifest.fingerprint != fingerprint
    assert ((copy / "notes.txt").read_text(), list(copy.parent.iterdir())) == ("mine", [copy])


def test_a_foreign_model_of_the_same_name_is_not_replaced(checkpoint, tmp_path):
    (tmp_path / "abn_boundary/1").mkdir(parents=True)
    with pytest.raises(AbnError, match="in the way"):
        export_repository(checkpoint, tmp_path, ExportOptions())


def test_a_new_version_goes_beside_the_old(copy, other_checkpoint, model, clip):
    added = export_repository(other_checkpoint, copy, ExportOptions(add_version=True))
    assert (added.version, Repository.versions(copy)) == (2, [1, 2])
    assert (
        Repository.open(copy, 1).manifest.fingerprint
        == model.pipeline.manifest.fingerprint
        != added.manifest.fingerprint
    )
    with pytest.raises(AbnError, match="other tensors"):
        export_repository(other_checkpoint, copy, ExportOptions(profile="accurate", add_version=True))


def test_a_damaged_repository_is_named(copy):
    Repository.open(copy).graph("fusion").write_bytes(b"short")
    with pytest.raises(AbnError, match=r"abn_fusion/1/model\.onnx is missing or cut short"):
        Model(copy)


@pytest.mark.parametrize(("runner", "tolerance"), [("torch", 1e-3), ("openvino", 3e-2)])
def test_every_engine_runs_the_same_pipeline(runner, tolerance, repository, clip):
    with Model(repository, runner=runner) as other, Model(repository, runner="onnx") as exact:
        found, expected = (sorted(table(each.infer(clip, top_k=5)).tolist()) for each in (other, exact))
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_a_plain_export_loses_no_model_and_no_tuning(copy, checkpoint, other_checkpoint):
    def export(source, **options):
        return export_repository(source, copy, ExportOptions(**options))

    config, first = copy / "abn_backbone/config.pbtxt", Repository.open(copy).manifest.fingerprint
    tuned = (
        config.read_text().replace("max_queue_size: 64", "max_queue_size: 9") + "instance_group { count: 3 } # ours\n"
    )
    config.write_text(tuned)
    second = export(other_checkpoint).manifest.fingerprint
    assert export(other_checkpoint).version == 2  # the same model takes its own place
    assert (Repository.versions(copy), config.read_text()) == ([1, 2], tuned)

    reshaped = export(checkpoint, profile="accurate")
    carried = read_model_config(config)
    assert (carried.instance_group[0].count, carried.dynamic_batching.default_queue_policy.max_queue_size) == (3, 9)
    assert tuple(carried.input[0].dims) == reshaped.manifest.stages["backbone"].inputs[0].shape
    export(other_checkpoint, profile="accurate")
    (retired,) = copy.glob("abn_manifest/retired/*")
    for version, (fingerprint, source) in enumerate(((first, checkpoint), (second, other_checkpoint)), start=1):
        kept = Repository.open(retired, version)
        assert kept.manifest.fingerprint == fingerprint
        assert (kept.checkpoint / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


def test_a_checkpoint_is_never_an_output_and_runs_as_itself(checkpoint, model, clip):
    with pytest.raises(AbnError, match="is a checkpoint"):
        export_repository(STARTER, checkpoint, ExportOptions())
    with Model(checkpoint) as direct:
        assert direct.infer(clip).fingerprint == model.pipeline.manifest.fingerprint


@pytest.mark.parametrize("preset", ["abn-activitynet", "abn-thumos", "slowfast"])
def test_the_papers_presets_ask_for_batches_that_fit(preset):
    network = NetworkConfig(inputs={"environment": 2048, "agents": 2048}, fusion={})
    config = extractor_only(preset).changed(network=network.model_dump())
    widths = MeasuredWidths(candidate_boxes=32, map_channels=2048, map_cells=8, environment=2048, feature=2048)
    manifest = Manifest(
        fingerprint="0" * 16, extractor_fingerprint="", config=config, stages=declare_stages(config, widths)
    )
    chain = manifest.route("snippets")
    assert 2 <= chain[0].max_batch <= (64 << 20) / sum(each.item_bytes for each in chain_inputs(chain))
    assert "abn_window" not in model_configs(manifest)


@pytest.mark.parametrize("profile", ["fast", "accurate"])
def test_profiles_find_the_same_actions(profile, checkpoint, model, clip, tmp_path):
    repository = export_repository(checkpoint, tmp_path / profile, ExportOptions(profile=profile))
    with Model(repository.root) as profiled:
        spans = [np.sort(table(each.infer(clip, top_k=5))[:, :2], axis=0) for each in (profiled, model)]
    np.testing.assert_allclose(*spans, atol=0.7)


def test_no_profile_gives_a_network_more_key_frames_than_it_learned_from():
    config = read_config(STARTER)
    assert PROFILES["accurate"].applied_to(config).extractor.backbone == config.extractor.backbone


@pytest.fixture(scope="module")
def fp16(checkpoint, tmp_path_factory):
    output = tmp_path_factory.mktemp("fp16") / "repository"
    return run("abn-export", "--checkpoint", checkpoint, "--trt", "fp16", "--output", output).stderr, Repository.open(
        output
    )


def test_fp16_export_says_what_it_built_and_writes_no_placeholder(fp16):
    messages, repository = fp16
    assert ("No plan was built" in messages) != all(
        (repository.folder(each) / PLAN_FILE).exists() for each in repository.manifest.stages
    )
    assert ("TensorRT-RTX" in messages) == bool(installed("tensorrt_rtx") and "No plan was built" in messages)
    for stage in repository.manifest.stages:
        graph = onnx.load(repository.graph(stage))
        onnx.checker.check_model(graph, full_check=True)
        is_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.graph.initializer)
        assert is_half == (stage not in ("fusion", "boundary"))
        assert read_model_config(repository.folder(stage).parent / "config.pbtxt").platform == "tensorrt_plan"
        assert read_model_config(repository.folder(stage).parent / "config.pbtxt").instance_group[0].gpus == [0]


def rejected_configs(root, tmp_path):
    """Triton checks a config before it looks for the backend, so a valid one fails on that alone."""
    triton, stages = find_triton(), Repository.open(root).manifest.stages
    options = ["--exit-on-error=false", "--disable-auto-complete-config", "--allow-grpc=false", "--allow-metrics=false"]
    options += [
        f"--model-repository={root}",
        f"--backend-directory={tmp_path}",
        "--http-address=127.0.0.1",
        f"--http-port={Ports.free().http}",
    ]
    with subprocess.Popen(
        [triton.executable, *options],
        env=triton.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        log = "".join(itertools.takewhile(lambda line: "Started HTTPService" not in line, process.stdout))
        process.kill()
    return [
        name for name in stages if not re.search(rf"failed to load 'abn_{name}'.*unable to find backend library", log)
    ], log


def test_triton_accepts_the_native_configs_and_would_refuse_a_wrong_one(copy, fp16, tmp_path):
    plans = shutil.copytree(fp16[1].root, tmp_path / "plans")
    for path in plans.glob("*/config.pbtxt") if gpu_name() is None else ():  # Triton would look for the GPU first
        path.write_text(
            path.read_text().replace("  kind: KIND_GPU\n", "  kind: KIND_CPU\n").replace("  gpus: [0]\n", "")
        )
    for root in (copy, plans):
        rejected, log = rejected_configs(root, tmp_path)
        assert not rejected, log
    config = copy / "abn_boundary/config.pbtxt"
    config.write_text(config.read_text().replace("max_batch_size: 8", "max_batch_size: -1"))
    assert "boundary" in rejected_configs(copy, tmp_path)[0]


def test_a_plan_from_another_tensorrt_gpu_or_model_is_stale(tmp_path):
    here = PlanRecord(tensorrt_version="10.13.3.9", gpu="NVIDIA L4 (SM 8.9)", fingerprint="a")
    assert "no plan" in why_plan_is_unusable(tmp_path, here)
    (tmp_path / PLAN_FILE).write_bytes(b"built elsewhere")
    assert "nothing records" in why_plan_is_unusable(tmp_path, here)
    changes = {
        "TensorRT 10.8.0.43": {"tensorrt_version": "10.8.0.43"},
        "for T4": {"gpu": "T4"},
        "other weights": {"fingerprint": "b"},
    }
    for reason, change in changes.items():
        (tmp_path / RECORD_FILE).write_text(here.changed(**change).model_dump_json())
        assert reason in why_plan_is_unusable(tmp_path, here)
    (tmp_path / RECORD_FILE).write_text(here.model_dump_json())
    assert why_plan_is_unusable(tmp_path, here) is None


def test_plans_in_a_repository_are_used_before_those_in_the_cache(repository, tmp_path, monkeypatch):
    opened = Repository.open(shutil.copytree(repository, tmp_path / "models"))
    opened = Repository(opened.root, opened.version, opened.manifest.changed(tensorrt=True))
    here = PlanRecord(tensorrt_version="11.1", gpu="L4", fingerprint=opened.manifest.fingerprint)
    monkeypatch.setattr("abn_core.formats.plans.local_plan_record", lambda _: here)
    for stage in opened.manifest.stages:
        assert usable_plans(opened) is None
        (opened.folder(stage) / PLAN_FILE).touch()
        (opened.folder(stage) / RECORD_FILE).write_text(here.model_dump_json())
    assert usable_plans(opened) == opened
