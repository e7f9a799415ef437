"""`fit`, `predict` and `evaluate` on made-up features: what is scored, and what is refused."""

import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from abn_core.config import NetworkConfig
from abn_core.errors import AbnError
from abn_core.evaluation.metrics import PROTOCOLS
from abn_core.evaluation.scoring import evaluate
from abn_core.formats.annotations import read_annotations
from abn_core.formats.checkpoint import SPLIT_FILE, Split, read_split
from abn_core.formats.outside_features import why_width_first
from abn_core.formats.results import read_predictions, result_entry, results_json
from abn_core.stages import batch_windows
from abn_core.training.fit import fit
from abn_core.training.predict import PredictOptions, predict_from_checkpoint
from abn_core.training.splitting import FitOptions
from support.helpers import command, run, saved

SMALL = (
    "base = 'context'\n[boundary]\nwindow_steps = 16\ntemporal_width = 8\nmatching_width = 8\nmap_width = 4\nbins = 4\n"
)
SMALL += "[training]\nepochs = 2\nbatch_windows = 4\nstretch = 1.0\n"


def save_features(folder, seed=0, is_transposed=False, lengths=(60,) * 6):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for index, snippets in enumerate(lengths):
        values = random.normal(size=(snippets, 8)).astype(np.float32)
        values[10:25, 0] += 8
        np.save(folder / f"v{index}.npy", values.T if is_transposed else values)


def trained(folder, output="model", **options):
    fit(folder / "features", folder / "labels.csv", folder / output, FitOptions(str(folder / "small.toml"), **options))
    return folder / output


@pytest.fixture
def folder(tmp_path):
    save_features(tmp_path / "features")
    saved(
        tmp_path, "video,start,end,label,video duration\n" + "".join(f"v{index}.mp4,2,5,x,12\n" for index in range(6))
    )
    saved(tmp_path, SMALL, "small.toml")
    return tmp_path


def test_by_default_only_unseen_videos_are_scored_and_any_other_figure_says_so(folder):
    split = read_split(trained(folder))
    assert (len(split.training), len(split.validation)) == (5, 1)
    labels = ("--annotations", "labels.csv")
    predict = ("abn-train", "predict", *labels, "--checkpoint", "model", "--features", "features", "--output", "p.json")
    score = ("abn-train", "evaluate", *labels, "--predictions", "p.json")
    run(*predict, cwd=folder)
    assert list(read_predictions(folder / "p.json").videos) == list(split.validation)  # keyed as `infer` keys them
    unseen = run(*score, cwd=folder)
    assert "training" not in unseen.stdout
    assert "missed" not in unseen.stderr
    run(*predict, "--subset", "all", cwd=folder)
    assert run(*score, cwd=folder).stdout == unseen.stdout
    lines = run(*score, "--subset", "all", cwd=folder).stdout.splitlines()
    assert {line.partition("  (")[2] for line in lines[: lines.index("")]} == {"includes training videos: 5 of 6)"}

    run("abn-client", "infer", "features", "--repository", "model", "--output", "i.json", cwd=folder)
    assert read_predictions(folder / "i.json").training_videos == list(split.training)
    assert "holds results of `abn-client infer`" in run(*predict, "--output", "i.json", cwd=folder, status=1).stderr


def test_a_model_with_no_record_is_not_taken_on_trust(folder):
    (trained(folder) / SPLIT_FILE).unlink()
    annotations = read_annotations(folder / "labels.csv")
    found = predict_from_checkpoint(folder / "model", folder / "features", annotations, PredictOptions())
    assert evaluate(annotations, None, None, found, PROTOCOLS["thumos"]).caveat == "may include training videos"


def test_a_namesake_of_another_length_is_not_a_training_video():
    split = Split(training={"camera": 60}, median_action_seconds=1).without_names()
    assert "camera" not in split.model_dump_json()
    assert [split.trained_on(*each) for each in (("camera", 60.1), ("camera", 90), ("door", 60))] == [
        True,
        False,
        False,
    ]


def test_a_run_is_not_resumed_on_other_features(folder):
    before = (trained(folder) / "model.safetensors").read_bytes()
    save_features(folder / "features")
    trained(folder)
    save_features(folder / "features", seed=1)
    with pytest.raises(AbnError, match="The features changed"):
        trained(folder)
    assert (folder / "model/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(("lengths", "evidence"), [((60,) * 6, "more alike"), (range(60, 66), "all have 8 rows")])
def test_width_first_features_are_never_read_as_time_first(lengths, evidence, folder):
    save_features(folder / "features", lengths=lengths)
    expected = (trained(folder, "expected") / "model.safetensors").read_bytes()
    save_features(folder / "features", is_transposed=True, lengths=lengths)
    with pytest.raises(AbnError, match=f"{evidence}.*--feature-order"):
        trained(folder)
    assert (trained(folder, feature_order="width-first") / "model.safetensors").read_bytes() == expected


def test_the_collected_features_are_told_apart(shared):
    for name in ("width-first", "two-labels", "short-among-long"):
        tables = [np.load(path) for path in (shared / "cases/features" / name / "features").iterdir()]
        assert bool(why_width_first(tables)) == (name == "width-first")


def test_large_windows_pass_a_few_at_a_time_and_train_the_same(folder, monkeypatch):
    largest = NetworkConfig(inputs={"environment": 8}, boundary={"window_steps": 512, "max_duration_steps": 512})
    assert batch_windows(largest) == 1
    saved(folder, SMALL.replace("bins", "dropout = 0.0\nbins"), "small.toml")
    whole = trained(folder, "whole")
    monkeypatch.setattr("abn_core.model.heads._BATCH_VALUES", 1)
    weights = [safetensors.torch.load_file(each / "model.safetensors") for each in (whole, trained(folder))]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_a_full_disk_names_the_file_and_keeps_no_half_of_it(folder):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = ("--features", "features", "--annotations", "labels.csv", "--preset", "small.toml", "--output", "model")
    done = run("abn-train", "fit", *arguments, cwd=folder, status=1, preexec_fn=limit_files)
    assert "Cannot write model/training-state.pt: File too large. Make room" in done.stderr
    assert not list((folder / "model").iterdir())
    saved(folder, results_json({"v0": [result_entry(2, 5, 1, "x")]}, {}), "p.json")
    with Path("/dev/full").open("wb") as full:
        score = command("abn-train", "evaluate", "--annotations", "labels.csv", "--predictions", "p.json")
        done = subprocess.run(score, cwd=folder, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("Cannot write standard output: No space left on device. Make room, and run again.\n")
