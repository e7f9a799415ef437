import subprocess

from abn_core.formats.features import read_header
from support.helpers import command, run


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

    (graph,) = (tmp_path / "cache").glob("extractor-*/abn_backbone/1/model.onnx")
    with graph.open("r+b") as file:
        file.seek(graph.stat().st_size // 2)
        file.write(bytes(64))
    assert "Preparing the model" in run("abn-client", *arguments("c")).stderr
    assert len({(tmp_path / name / "video1.safetensors").read_bytes() for name in "abc"}) == 1
    assert read_header(tmp_path / "c/video1.safetensors").duration_seconds == 8
