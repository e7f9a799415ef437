"""A running `abn-serve` follows its repository."""

import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import requests

from abn_client import ConnectionOptions, Model
from abn_client.runners.status import server_status
from abn_core.formats.repository import Repository
from abn_export.build.exporter import ExportOptions, export_repository
from abn_export.triton.server import Ports, serving
from abn_export.triton.supervising import Updater
from support.footage import action_video
from support.helpers import CLIP_ACTIONS, abn_serve, assert_same_proposals, message, once_at, run, wait_for

IMPATIENT = ConnectionOptions(retry_seconds=0)


@pytest.fixture(scope="module")
def two_versions(repository, other_checkpoint, tmp_path_factory):
    root = shutil.copytree(repository, tmp_path_factory.mktemp("versions") / "models")
    export_repository(other_checkpoint, root, ExportOptions())
    return root


@pytest.fixture
def served(two_versions, tmp_path):
    root = shutil.copytree(two_versions, tmp_path / "models")
    first, second = (Repository.open(root, version) for version in (1, 2))
    first.activate()
    with abn_serve(root, ports := Ports.free()) as process:
        message(process, "Ready")

        def activate(repository):
            repository.activate()
            assert repository.manifest.fingerprint in message(process, "Ready")

        url = f"127.0.0.1:{ports.grpc}"
        yield SimpleNamespace(
            root=root, first=first, second=second, process=process, ports=ports, url=url, activate=activate
        )


def test_a_video_ends_on_its_version_and_the_next_takes_the_new_and_then_the_old(
    served, model, other_repository, clip, caplog
):
    with Model(url=served.url, connection=IMPATIENT) as remote, Model(other_repository) as other:
        progress, done = once_at(4, lambda: served.activate(served.second))
        assert_same_proposals(remote.infer(clip, top_k=9, progress=progress), model.infer(clip, top_k=9))
        assert_same_proposals(remote.infer(clip, top_k=9), other.infer(clip, top_k=9))
        status = server_status(served.url)
        assert (status.models[0].version, status.models[-1].version, len(done)) == ("2", "1", 1)
        run("abn-export", "--activate", 1, "--output", served.root)
        message(served.process, "version 1.\n")
        message(served.process, "Ready")
        assert_same_proposals(remote.infer(clip, top_k=9), model.infer(clip, top_k=9))
    assert "starts again" not in caplog.text and "failed" not in caplog.text


def test_a_version_that_cannot_load_leaves_the_old_and_callers_cannot_load_any(served, model, clip):
    graph = served.second.graph("boundary")
    graph.write_bytes(bytes(len(whole := graph.read_bytes())))
    served.second.activate()
    assert "Triton did not load it" in message(served.process, "Version 1 stays")
    http = f"http://127.0.0.1:{served.ports.http}/v2"
    for action in ("load", "unload"):
        assert not requests.post(f"{http}/repository/models/abn_snippets/{action}").ok
    assert requests.get(f"{http}/health/ready").ok
    with Model(url=served.url, connection=IMPATIENT) as remote:
        assert_same_proposals(remote.infer(clip, top_k=9), model.infer(clip, top_k=9))
        graph.write_bytes(whole)
        served.activate(served.second)
        assert remote.infer(clip).fingerprint == served.second.manifest.fingerprint


def test_an_export_with_other_tensors_is_taken_too(served, pretrained, clip, dataset, features, tmp_path):
    recipe = tmp_path / "longer.toml"
    recipe.write_text(f'base = "{pretrained / "tiny.toml"}"\n[boundary]\nwindow_steps = 32\n')
    data = ("--features", features, "--annotations", dataset / "annotations.json")
    run("abn-train", "fit", *data, "--preset", recipe, "--epochs", 1, "--output", tmp_path / "longer")
    with Model(url=served.url, connection=IMPATIENT) as remote:
        new = export_repository(tmp_path / "longer", served.root, ExportOptions())
        assert new.manifest.fingerprint in message(served.process, "Ready")
        assert remote.infer(clip).fingerprint == new.manifest.fingerprint
    shapes = requests.get(f"http://127.0.0.1:{served.ports.http}/v2/models/abn_proposals").json()["inputs"]
    assert shapes[0]["shape"][1] == 32


def test_a_stream_moves_over_and_says_so(served, tmp_path):
    content = action_video(tmp_path / "camera.ts", 40, CLIP_ACTIONS, options={"g": "10"}).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")

    def play():
        with pipe.open("wb", buffering=0) as writer:
            writer.write(content[: len(content) // 2])
            served.activate(served.second)
            time.sleep(2)  # until the stream asks again
            writer.write(content[len(content) // 2 :])

    threading.Thread(target=play, daemon=True).start()
    with Model(url=served.url, connection=IMPATIENT) as remote:
        lines = list(remote.stream(pipe, min_score=0.02, max_window_seconds=5))
    models = [(line["event"], line["model"]) for line in lines if "model" in line]
    assert models == [("start", served.first.manifest.fingerprint), ("model", served.second.manifest.fingerprint)]
    kinds = [line["event"] for line in lines]
    assert (lines[-1]["seconds"], "gap" in kinds) == (40, False)
    assert kinds.count("alert") == kinds.count("proposal") + kinds.count("retraction") > 0


def test_an_idle_version_is_unloaded_and_can_come_back(two_versions, model, other_repository, clip, monkeypatch):
    monkeypatch.setattr("abn_export.triton.supervising._IDLE_SECONDS", 0.3)
    first, second = (Repository.open(two_versions, version) for version in (1, 2))
    with serving(first) as server, Model(url=server.url()) as remote, Model(other_repository) as other:
        updater = Updater(server, first)

        def replace(old, new):
            updater.activate(new)
            ready = f"/v2/models/abn_snippets_{old.manifest.fingerprint}/ready"
            wait_for(lambda: updater.unload_idle() or server.ask(ready) is None)

        late = remote.infer(clip, top_k=9, progress=once_at(4, lambda: replace(first, second))[0])
        assert_same_proposals(late, other.infer(clip, top_k=9))
        wait_for(lambda: not server.stubs(first.manifest.fingerprint))
        replace(second, first)  # the client's open connections still refer to the second
        updater.activate(second)
        assert_same_proposals(remote.infer(clip, top_k=9), late)
        updater.activate(first)
        assert_same_proposals(remote.infer(clip, top_k=9), model.infer(clip, top_k=9))
        updater.pause()


def test_an_export_makes_its_own_version_active(two_versions, checkpoint, tmp_path):
    root = shutil.copytree(two_versions, tmp_path / "models")
    assert "has no version 7" in run("abn-export", "--activate", 7, "--output", root, status=1).stderr
    Repository.open(root, 1).activate()
    assert Repository.open(root).version == 1
    assert export_repository(checkpoint, root, ExportOptions()).version == Repository.open(root).version == 3
