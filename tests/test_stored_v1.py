"""What users stored with format version 1 opens, and gives the outputs that it gave then."""

import json
import shutil

import numpy as np
import pytest

from abn_core.formats.features import FeatureSource
from abn_core.formats.repository import Repository
from abn_export.triton.server import serving
from support.helpers import ROOT, run

DATA = ("--features", "features", "--annotations", "annotations.json")
KINDS = ["released", "paper", "context", "coverage"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored_v1", tmp_path / "stored"))
    return tmp_path / "stored"


def assert_same_results(text, expected_path, tolerance=1e-4, count=10):
    """Near-ties may swap places, so each expected row is looked for among those found."""
    found, expected = json.loads(text)["results"], json.loads(expected_path.read_text())["results"]
    assert list(found) == list(expected)
    for name, rows in expected.items():
        scores = [[row["score"] for row in each[:count]] for each in (found[name], rows)]
        np.testing.assert_allclose(*scores, atol=tolerance)
        for row in (row for row in rows[:count] if row["score"] > rows[-1]["score"] + 2 * tolerance):
            labels = [each["label"] for each in found[name] if each["segment"] == row["segment"]]
            assert labels and row["label"] in [*labels, None]  # `predict` gives no zero-shot names


def predict_output(checkpoint):
    return run("abn-train", "predict", "--checkpoint", checkpoint, *DATA, "--subset", "all", "--top-k", 10).stdout


def inferred(*options):
    return run("abn-client", "infer", "videos", "--top-k", 10, "--format", "json", *options).stdout


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_predict_the_same_from_the_features(kind, stored):
    assert_same_results(predict_output(f"checkpoints/{kind}"), stored / f"outputs/predict-{kind}.json")


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_export_and_give_the_same_from_the_videos(kind, stored):
    run("abn-export", "--checkpoint", f"checkpoints/{kind}", "--output", "again")
    assert_same_results(inferred("--repository", "again"), stored / f"outputs/predict-{kind}.json", tolerance=1e-2)


def test_an_interrupted_run_resumes_to_the_same_model(stored):
    recipe = stored / "recipes/context.toml"
    recipe.write_text('base = "context"\n' + recipe.read_text())  # the changelog's upgrade step
    done = run("abn-train", "fit", *DATA, "--preset", "recipes/context.toml", "--output", "interrupted")
    assert "Resuming after epoch 2 of 4" in done.stderr
    # Other processors round differently, and training carries that on.
    assert_same_results(predict_output("interrupted"), stored / "outputs/predict-context.json", tolerance=0.03, count=1)


@pytest.mark.parametrize(("runner", "tolerance"), [("onnx", 1e-3), ("torch", 1e-3), ("auto", 1e-2)])
def test_the_repository_gives_the_same(runner, tolerance, stored):
    options = ("--repository", "repository", "--runner", runner)
    assert_same_results(inferred(*options), stored / "results.json", tolerance)
    if runner == "onnx":
        labelled = inferred(*options, "--labels", "run,sit down")
        assert_same_results(labelled, stored / "outputs/infer-labels.json", tolerance)


def test_the_repository_is_served(stored):
    with serving(Repository.open(stored / "repository")) as server:
        assert_same_results(inferred("--url", server.url()), stored / "results.json", tolerance=1e-2)


def test_the_results_score_the_same(stored):
    options = ("--annotations", "annotations.json", "--predictions", "results.json", "--format", "json")
    found = json.loads(run("abn-train", "evaluate", *options).stdout)
    expected = json.loads((stored / "outputs/evaluate.json").read_text())
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["results.json", "results.csv"])
def test_saved_results_are_taken_up_again_unless_they_were_edited(name, stored):
    arguments = ("abn-client", "infer", "videos", "--repository", "repository", "--top-k", 10, "--output", name)
    original = (stored / name).read_bytes()
    (stored / name).write_bytes(original.replace(b"slide", b"stand", 1))
    assert "was edited" in run(*arguments, status=1).stderr
    (stored / name).write_bytes(original)
    run(*arguments)
    assert (stored / name).read_bytes().count(b"lide") == 40


def test_a_feature_folder_goes_on_with_its_own_extractor(stored):
    before = FeatureSource(stored / "features/video1.safetensors").read()
    (stored / "features/video1.safetensors").unlink()
    run("abn-client", "extract", "videos/video1.mp4", "--output", "features")
    after = FeatureSource(stored / "features/video1.safetensors").read()
    np.testing.assert_allclose(after["environment"], before["environment"], atol=3e-2)


def test_a_new_version_goes_beside_the_stored_one(stored):
    run("abn-export", "--checkpoint", "checkpoints/context", "--output", "repository", "--add-version")
    assert Repository.versions(stored / "repository") == [1, 2]
