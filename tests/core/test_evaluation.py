import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from abn_core.evaluation.class_scores import join_class_scores
from abn_core.evaluation.metrics import PROTOCOLS, blind_pyramid, precision_scores, recall_curve, recall_of_best
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.results import Predicted, read_predictions, result_entry, results_json
from support.helpers import run, saved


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
            len({label for each in annotations.under_class(node).subset("training").values() for label in each.labels})
            == classes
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
        read_predictions(predictions_file(tmp_path, a=[(1, 2, 0.8, None)])).videos, tmp_path / "classes.json", 2
    )["a"]
    assert (joined.labels, joined.scores.tolist()) == (["jump", "run"], [0.4, 0.2])


def test_an_unlabelled_segment_is_no_class_and_letter_case_is_none_either(tmp_path):
    truth = saved(tmp_path, "video,start,end,label\na,1,4,open\na,10,12,close\nb,3,8,open\nb,15,17,\n")
    named = {"a": [(1, 4, 0.9, "Open"), (10, 12, 0.9, "close")], "b": [(3, 8, 0.8, "open"), (15, 17, 0.95, "open")]}
    assert scores(truth, predictions_file(tmp_path, **named))["average_mAP"] == 100


def test_a_plot_replaces_only_an_earlier_plot(tmp_path):
    truth, notes = saved(tmp_path, "video,start,end\na,1,4\n"), saved(tmp_path, "pip install abn-serve", "notes.png")
    (predictions := tmp_path / "p.json").write_text(results_json({"a": [result_entry(1, 4, 1, None)]}, {}))
    arguments = ("abn-train", "evaluate", "--annotations", truth, "--predictions", predictions, "--plot")
    for target, cause in ((predictions, "is an input"), (truth, "is an input"), (notes, "did not write it")):
        before = target.read_bytes()
        assert cause in run(*arguments, target, status=1).stderr
        assert target.read_bytes() == before
    for _ in range(2):
        run(*arguments, tmp_path / "recall.png")


def test_memory_grows_with_the_segments_and_not_with_their_pairs():
    truth, starts = VideoTruth("a"), 10.0 * np.arange(1500)
    for start in starts:
        truth.add(start, start + 4, "x", "")
    segments = np.c_[starts, starts + 4].repeat(5, axis=0)
    found = {"a": Predicted(segments, np.tile([1, 0.4, 0.3, 0.2, 0.1], 1500), ["x"] * len(segments))}
    tracemalloc.start()
    curve, precision = (
        recall_curve({"a": truth}, found, PROTOCOLS["thumos"]),
        precision_scores({"a": truth}, found, PROTOCOLS["thumos"]),
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (curve.recall[0, -1], precision["average_mAP"]) == pytest.approx((100 * 1000 / 1500, 100))
    assert peak_bytes < 1500 * len(segments) * 8 / 3  # a third of one table of all pairs
