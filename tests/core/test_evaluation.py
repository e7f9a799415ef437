import json

import pytest
from PIL import Image

from abn_core.evaluation.class_scores import join_class_scores
from abn_core.evaluation.metrics import PROTOCOLS, blind_pyramid, recall_of_best
from abn_core.formats.annotations import read_annotations, read_predictions
from support.helpers import run


def scores(annotations, predictions, *options):
    return json.loads(
        run(
            "abn-train",
            "evaluate",
            "--annotations",
            annotations,
            "--predictions",
            predictions,
            "--format",
            "json",
            *options,
        ).stdout
    )


def predictions_file(folder, **videos):
    results = {
        name: [{"segment": each[:2], "score": each[2], "label": each[3]} for each in rows]
        for name, rows in videos.items()
    }
    (folder / "predictions.json").write_text(json.dumps({"results": results}))
    return folder / "predictions.json"


@pytest.mark.parametrize("name", ["activitynet12_tag_proposals.json", "activitynet13_upc_detections.json"])
def test_matches_the_official_evaluator(name, shared):
    folder = shared / "oracles/evaluation"
    expected = json.loads((folder / "expected.json").read_text())[name]
    found = scores(folder / f"{name.partition('_')[0]}_truth.json", folder / name, "--subset", "validation")
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_class_subtree(shared, caplog):
    annotations = read_annotations(shared / "oracles/evaluation/activitynet13_truth.json")
    for node, classes in (("Sports, Exercise, and Recreation", 86), ("Socializing, Relaxing, and Leisure", 38)):
        assert (
            len({label for each in annotations.select("training", node).values() for label in each.labels}) == classes
        )
    assert "The class tree lacks volleyball" in caplog.text  # the paper's 87th sport, which the tree names otherwise


def test_blind_pyramid_baseline(shared):
    truths = read_annotations(shared / "data/surgery/annotations.json").subset("validation")
    blind = {name: blind_pyramid(each.duration_seconds) for name, each in truths.items()}
    assert recall_of_best(truths, blind, 100, PROTOCOLS["activitynet"].recall_thresholds) == pytest.approx(
        60.1, abs=0.05
    )


def test_thumos_forgives_ambiguous_segments_and_draws_curves(tmp_path):
    (truth := tmp_path / "truth").mkdir()
    (truth / "Dive_test.txt").write_text("a  10 20\r\na  50 60\r\n")
    (truth / "Ambiguous_test.txt").write_text("a  30 35\n")
    path = predictions_file(
        tmp_path, a=[(31, 34, 0.9, "Dive"), (10, 20, 0.8, "Dive"), (70, 80, 0.7, "Dive"), (50, 55.2, 0.6, "Dive")]
    )
    found = scores(truth, path, "--subset", "test", "--protocol", "thumos", "--plot", tmp_path / "recall.png")
    assert found["mAP@0.5"] == pytest.approx(100 * (1 + 2 / 3) / 2)
    assert found["mAP@0.6"] == pytest.approx(50)
    assert found["AR@50"] == pytest.approx(100 * 12 / 22)
    assert Image.open(tmp_path / "recall.png").width > 500


def test_mismatches_are_counted_or_refused(tmp_path):
    (truth := tmp_path / "truth.csv").write_text("video,start,end,video duration\na,1,2,9\nb,3,12,9\n")
    arguments = ("evaluate", "--annotations", truth, "--predictions", predictions_file(tmp_path, z=[(1, 2, 1, None)]))
    assert "No prediction matches" in run("abn-train", *arguments, status=1).stderr
    predictions_file(tmp_path, v_a=[(1, 2, 1, None)])
    done = run("abn-train", *arguments)
    assert "1 of 2 videos have no predictions" in done.stderr
    assert "truth.csv, row 3" in done.stderr
    assert "AR@100        50.00" in done.stdout


@pytest.mark.parametrize(
    "document",
    [
        {
            "results": {
                "a": [{"label": "run", "score": 0.25}, {"label": "jump", "score": 0.5}, {"label": "sit", "score": 0.1}]
            }
        },
        {"class": ["run", "jump", "sit"], "results": {"v_a": [0.25, 0.5, 0.1]}},
    ],
)
def test_detection_joins_the_best_video_classes(document, tmp_path):
    (tmp_path / "classes.json").write_text(json.dumps(document))
    joined = join_class_scores(
        read_predictions(predictions_file(tmp_path, a=[(1, 2, 0.8, None)])), tmp_path / "classes.json", 2
    )["a"]
    assert (joined.labels, joined.scores.tolist()) == (["jump", "run"], [0.4, 0.2])
