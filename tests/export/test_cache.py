import shutil
import subprocess

from abn_core.config import ModelConfig, NetworkConfig
from abn_core.formats.features import read_header
from abn_core.model.network import Network, save_checkpoint
from abn_core.support.digests import source_digest
from abn_export.cache import cached_repository, code_digest
from support.helpers import ROOT, command, run


def test_two_first_runs_share_one_export_and_a_damaged_cache_repairs_itself(pretrained, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("ABN_CACHE", str(tmp_path / "cache"))

    def arguments(name):
        return (
            "extract",
            dataset / "videos/video1.mp4",
            "--preset",
            pretrained / "tiny.toml",
            "--output",
            tmp_path / name,
        )

    processes = [
        subprocess.Popen(command("abn-client", *arguments(name)), stderr=subprocess.PIPE, text=True) for name in "ab"
    ]
    messages = "".join(each.communicate()[1] for each in processes)
    assert ([each.returncode for each in processes], messages.count("Preparing the model")) == ([0, 0], 1), messages

    (graph,) = (tmp_path / "cache").glob("models/*/abn_backbone/1/model.onnx")
    with graph.open("r+b") as file:
        file.seek(graph.stat().st_size // 2)
        file.write(bytes(64))
    assert "Preparing the model" in run("abn-client", *arguments("c")).stderr
    assert len({(tmp_path / name / "video1.safetensors").read_bytes() for name in "abc"}) == 1
    assert read_header(tmp_path / "c/video1.safetensors").duration_seconds == 8


def test_changed_code_is_exported_again(tmp_path, monkeypatch):
    code = shutil.copytree(ROOT / "abn_core/model", tmp_path / "code")
    monkeypatch.setenv("ABN_CACHE", str(tmp_path / "cache"))
    assert code_digest() == source_digest(ROOT / "abn_core", ROOT / "export/abn_export")
    monkeypatch.setattr("abn_export.cache.code_digest", lambda: source_digest(code))
    config = NetworkConfig(inputs={"environment": 4}, boundary={"window_steps": 8, "max_duration_steps": 8, "bins": 2})
    save_checkpoint(Network(config), ModelConfig(network=config), tmp_path / "model")
    first = cached_repository(tmp_path / "model").root
    assert cached_repository(tmp_path / "model").root == first
    (code / "fusion.py").write_text("changed")
    assert cached_repository(tmp_path / "model").root != first
