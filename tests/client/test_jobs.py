"""Folders of videos: saving, resuming, and Ray."""

import json
import os
import pickle
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest
import safetensors.numpy

from abn_client.jobs.ray_job import plan_workers
from abn_client.model_source import ModelSource
from abn_client.train_cli import app
from abn_client.video.inputs import find_inputs
from abn_core.formats.annotations import read_annotations
from abn_core.formats.checkpoint import read_config
from abn_core.formats.features import FeatureSource
from abn_core.model.stage_modules import load_stages
from abn_core.motion_channels import MOTION_CHANNELS
from abn_core.presets import extractor_only, load_recipe
from abn_core.proposals.segments import temporal_iou
from abn_core.support.atomic import write_text
from abn_core.training.starter.falls import train_fall_recogniser
from abn_core.training.starter.head import train_head
from abn_core.training.starter.recipe import training_sets
from abn_core.words.movements import Movements
from support.footage import action_video
from support.helpers import command, predicted, regions, results, run, saved, slow


def test_folders_skip_what_is_not_video_and_keep_namesakes_apart(tmp_path):
    names = [
        "a/clip.mp4",
        "b/clip.mp4",
        "b/clip.MOV",
        "Solo.MKV",
        "x.mp4",
        "X.mp4",
        "._Solo.MKV",
        ".cache/old.mp4",
        "notes.txt",
        "app.ts",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("let x = 1")
    keys = [each.key for each in find_inputs([tmp_path, tmp_path / "Solo.MKV"])]
    assert len({key.casefold() for key in keys}) == len(keys) == 6
    assert {"Solo", "a/clip", "b/clip.mp4", "b/clip.MOV"} < set(keys)


def test_a_rerun_redoes_only_what_changed_and_bad_videos_do_not_stop_the_rest(
    videos, repository, other_repository, tmp_path
):
    (videos / "empty.mp4").touch()
    whole = action_video(tmp_path / "whole.mkv", 8, [(1, 3)]).read_bytes()
    (videos / "cut.mkv").write_bytes(whole[: len(whole) * 4 // 5])
    arguments = ("infer", videos, "--output", output := tmp_path / "out.json", "--repository")
    done = run("abn-client", *arguments, repository, status=1)
    assert "empty.mp4 is empty" in done.stderr
    assert "cut.mkv is cut short: it stops at" in done.stderr
    first = results(output)
    assert (len(first), list(json.loads(output.read_text())["external_data"]["incomplete"])) == (10, ["cut"])

    (videos / "empty.mp4").unlink()
    (videos / "cut.mkv").write_bytes(whole)
    shutil.copy(videos / "video2.mp4", videos / "video1.mp4")
    assert "8 of 10 videos are already done" in run("abn-client", *arguments, repository).stderr
    assert results(output)["video1"] == results(output)["video2"] == first["video2"] != first["video1"]
    assert "already done" not in run("abn-client", *arguments, other_repository).stderr
    assert results(output)["video2"] != first["video2"]


@pytest.mark.parametrize("verb", ["infer", pytest.param("extract", marks=slow)])
def test_kill_9_at_ten_moments_then_a_rerun_equals_a_clean_run(verb, videos, repository, tmp_path):
    def arguments(name):
        return (
            verb,
            videos,
            "--repository",
            repository,
            "--output",
            tmp_path / name / ("out.json" if verb == "infer" else ""),
        )

    def contents(name):
        return {path.name: path.read_bytes() for path in (tmp_path / name).glob("[!.]*")}

    run("abn-client", *arguments("clean"))
    random, unfinished = np.random.default_rng(0), 0
    for moment in range(10 if verb == "infer" else 3):
        folder, saved = tmp_path / f"killed{moment}", random.integers(1, 8)
        with subprocess.Popen(command("abn-client", *arguments(folder.name)), stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and len(list(folder.rglob("*"))) < saved:
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.03))
            process.kill()
        unfinished += contents(folder.name) != contents("clean")
        run("abn-client", *arguments(folder.name))
        assert contents(folder.name) == contents("clean")
    assert unfinished


def test_extract_resumes_and_matches_through_triton(videos, repository, server, tmp_path):
    run("abn-client", "extract", videos, "--repository", repository, "--output", tmp_path / "here")
    run("abn-client", "extract", videos / "video1.mp4", "--url", server.url(), "--output", tmp_path / "there")
    here, there = (FeatureSource(tmp_path / name / "video1.safetensors").read() for name in ("here", "there"))
    for name, array in here.items():
        np.testing.assert_allclose(array, there[name], atol=2e-3, rtol=2e-3)
    os.truncate(tmp_path / "here/video2.safetensors", 2000)
    assert (
        "8 of 9 videos are already extracted"
        in run("abn-client", "extract", videos, "--url", server.url(), "--output", tmp_path / "here").stderr
    )


@slow
@pytest.mark.parametrize("through_triton", [False, True])
def test_ray_survives_a_killed_worker(through_triton, videos, clip, repository, server, tmp_path):
    pytest.importorskip("ray")
    for index in range(6):
        shutil.copy(clip, videos / f"z{index}.mp4")
    source = ("--url", server.url()) if through_triton else ("--repository", repository)
    run("abn-client", "infer", videos, *source, "--top-k", 3, "--output", tmp_path / "plain.json")
    arguments = ("infer", videos, *source, "--top-k", 3, "--output", output := tmp_path / "ray.json", "--ray", "local")
    with subprocess.Popen(command("abn-client", *arguments), stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 120
        while not output.exists() and process.poll() is None:
            time.sleep(0.01)
            if time.monotonic() > deadline:
                process.terminate()
        assert process.poll() is None, process.stderr.read()
        workers = [
            each
            for each in psutil.Process(process.pid).children(recursive=True)
            if "MapWorker" in " ".join(each.cmdline())
        ]
        sockets = [
            each for child in psutil.Process(process.pid).children(recursive=True) for each in child.net_connections()
        ]
        addresses = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
        assert addresses <= {"127.0.0.1", "::1"}
        workers[0].kill()
        assert len(results(output)) < 15
        messages = process.communicate(timeout=300)[1]
    assert process.returncode == 0, messages
    assert not regions(server)
    assert list(results(output)) == list(results(tmp_path / "plain.json"))
    for name, entries in results(tmp_path / "plain.json").items():
        np.testing.assert_allclose(
            [each["score"] for each in results(output)[name]], [each["score"] for each in entries], atol=1e-3
        )


def test_folders_follow_links_once_and_say_what_they_pass_over(tmp_path, caplog):
    caplog.set_level("INFO")
    for name in (
        "in/a.264",
        "in/b.265",
        "in/c.dav",
        "in/real/d.mp4",
        "elsewhere/e.mp4",
        "in/x.txt",
        "in/y.txt",
        "in/z.raw",
    ):
        write_text(tmp_path / name, "x")
    for link, target in (
        ("in/linked", "elsewhere"),
        ("in/again", "in/real"),
        ("in/real/up", "."),
        ("elsewhere/back", "in"),
    ):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [each.path.relative_to(tmp_path / "in").as_posix() for each in find_inputs([tmp_path / "in"])] == [
        "a.264",
        "b.265",
        "c.dav",
        "linked/e.mp4",
        "real/d.mp4",
    ]
    assert "Passed over 3 other files (2 .txt, 1 .raw)" in caplog.text


def test_a_ray_job_carries_no_secret_and_its_workers_use_their_own(monkeypatch):
    monkeypatch.setenv("ABN_AUTHORIZATION", "Bearer drivers-secret")
    sent = pickle.dumps(ModelSource(urls=("localhost:8001",)))
    monkeypatch.setenv("ABN_AUTHORIZATION", "Bearer workers-own")
    assert b"secret" not in sent
    assert pickle.loads(sent).connection.headers == {"authorization": "Bearer workers-own"}


@pytest.mark.parametrize(
    ("nodes", "is_remote", "expected"),
    [
        ([{"memory": 1}], False, (1, 0, 1)),
        ([{}, {"CPU": 3}, {"CPU": 5}], False, (2, 0, 3)),
        ([{}, {"CPU": 3}], True, (1, 0, 3)),
        ([{"CPU": 2}, {"CPU": 16, "GPU": 2}], False, (8, 1, 2)),
    ],
)
def test_ray_workers_fit_their_nodes(nodes, is_remote, expected):
    assert plan_workers(nodes, is_remote) == expected


def test_the_starter_and_persons_commands_rebuild_what_is_shipped(pretrained, dataset, features, tmp_path, monkeypatch):
    monkeypatch.setattr("abn_core.training.starter.recipe._WINDOWS_PER_EPOCH", 160)
    for name in ("room", "hall"):
        shutil.copytree(dataset, tmp_path / "data" / name)
    shutil.copytree(dataset / "videos", tmp_path / "data/clips")
    recipe = saved(
        tmp_path, f'base = "{pretrained / "tiny.toml"}"\n[decoding]\nsuppression = "coverage"', "starter.toml"
    )
    common = [str(tmp_path / "data"), "--preset", str(recipe), "--output"]
    app(
        ["starter", *common, str(tmp_path / "starter"), "--features", str(tmp_path / "features")], standalone_mode=False
    )
    truths = read_annotations(dataset / "annotations.json").videos
    for name, found in predicted(tmp_path / "starter", features, dataset / "annotations.json", 5).items():
        assert temporal_iou(truths[name].segments, found.segments).max() > 0.6
    assert read_config(tmp_path / "starter").network.calibration.segments == 12
    app(["persons", *common, str(head := tmp_path / "head.safetensors"), "--views", "16"], standalone_mode=False)
    config = extractor_only(str(recipe)).changed(extractor={"detector": {"kind": "map", "weights": str(head)}})
    assert load_stages(config, None)["detector"].spec.outputs[0].shape == (16, 4)


def test_the_head_and_the_fall_network_can_be_rebuilt(dataset, features, tmp_path, monkeypatch):
    labels = shutil.copytree(dataset, tmp_path / "data/room") / "annotations.json"
    labels.write_text(labels.read_text().replace("slide", "fall"))
    for name in ("room", "clips"):
        shutil.copytree(features, tmp_path / "features" / name)
    monkeypatch.setattr("abn_core.training.starter.head._WINDOWS_PER_EPOCH", 8)
    recipe = load_recipe("pretrained-head").changed(training={"epochs": 1})
    train_head(tmp_path / "data", tmp_path / "features", tmp_path / "head", recipe)
    assert read_config(tmp_path / "head").network.classes == ("room/fall",)

    sets, _ = training_sets(tmp_path / "data", tmp_path / "features", ())
    train_fall_recogniser([sets["room"]], tmp_path / "falls.safetensors")
    weights = safetensors.numpy.load_file(tmp_path / "falls.safetensors")
    monkeypatch.setattr("abn_core.words.movements._fall_weights", lambda: weights)
    window = np.rint(5 * read_annotations(labels).videos["video8"].segments).astype(int)
    motions = (FeatureSource(features / f"video{n}.safetensors").read()["environment"] for n in (8, 0))
    seen, calm = (Movements(each[:, -MOTION_CHANNELS:], None, 5).chances("fall", window)[0] for each in motions)
    assert seen > 0.5 > calm
