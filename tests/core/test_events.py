"""Events, their calibration, and the figures that `evaluate` gives for them."""

import itertools
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_core.config import NetworkConfig
from abn_core.errors import UsageError
from abn_core.evaluation.event_scores import score_events
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.results import Predicted, describe_run, result_entry, results_json
from abn_core.formats.video_names import VideoFacts
from abn_core.proposals.events import EventRule, Strictness, event_rule, listed_rows, mark_events
from abn_core.training.calibrating import calibrate
from support.helpers import run, saved

HOSTILE = "<script>alert(1)</script>"


@given(st.integers(0, 1000), st.booleans())
def test_an_event_is_what_no_better_event_mostly_overlaps(seed, may_overlap):
    random = np.random.default_rng(seed)
    starts, scores = random.uniform(0, 30, 40), np.sort(random.random(40))[::-1]
    rows = list(zip(starts, starts + random.uniform(0.1, 8, 40), scores, random.choice(["a", "b"], 40), strict=True))
    marks = mark_events(rows, EventRule(0.5, {"a": 0.2}, may_overlap))
    for index, (start, end, score, label) in enumerate(rows):
        rivals = [row for row in itertools.compress(rows[:index], marks) if row[3] == label or not may_overlap]
        is_taken = any(min(end, b) - max(start, a) > min(end - start, b - a) / 2 for a, b, _, _ in rivals)
        assert marks[index] == (score >= {"a": 0.2, "b": 0.5}[label] and not is_taken)


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 20))
def test_a_listing_holds_every_event_and_the_best_others(marks, count):
    is_listed, marks = listed_rows(marks, count), np.array(marks, bool)
    assert is_listed[marks].all()
    assert is_listed.sum() == max(marks.sum(), min(count, len(marks)))
    assert sorted(is_listed[~marks], reverse=True) == is_listed[~marks].tolist()


def overconfident(seed):
    """A detector that overstates its odds, on three hours of video."""
    random, truths, predictions = np.random.default_rng(seed), {}, {}
    for name in map(str, range(60)):
        starts, scores = 3.0 * np.arange(60), random.random(60) ** 0.5
        truths[name] = VideoTruth(name)
        odds = (scores / (1 - scores)) ** 1.5 / 6
        for start in starts[random.random(60) < odds / (1 + odds)]:
            truths[name].add(start, start + 2, "x", "")
        predictions[name] = Predicted(np.c_[starts, starts + 2], scores, ["x"] * 60)
    return truths, predictions


@pytest.fixture(scope="module")
def network():
    calibration = calibrate(*overconfident(0), hours=3, classes_may_overlap=True)
    return NetworkConfig(inputs={"environment": 4}, classes=("x",), calibration=calibration)


def on_new_videos(network, wanted):
    truths, raw = overconfident(1)
    chances = {name: network.calibration.chances(each.scores) for name, each in raw.items()}
    rule = event_rule(network, wanted)
    marked = {name: Predicted(each.segments, chances[name], each.labels).marked(rule) for name, each in raw.items()}
    return score_events(truths, marked, dict.fromkeys(truths, 180))


def test_a_calibrated_score_is_the_share_that_are_right(network):
    rows = on_new_videos(network, Strictness()).ranked
    for low in (0, 0.2, 0.4, 0.6, 0.8):
        near = rows.take((low <= rows.scores) & (rows.scores < low + 0.2))
        assert near.is_right.mean() == pytest.approx(near.scores.mean(), abs=0.1)
    assert network.calibration.score_with(network.calibration.chances(np.array(0.7))) == pytest.approx(0.7)


def test_thresholds_give_what_was_asked_for_on_new_videos(network):
    def figure(name, **wanted):
        return on_new_videos(network, Strictness(**wanted)).overall.figures[name].value

    assert figure("F1") >= max(figure("F1", min_score=each) for each in (0.1, 0.3, 0.5, 0.7)) - 1.5
    assert figure("recall", recall=0.9) == pytest.approx(90, abs=4)
    assert figure("false_alarms_per_hour", false_alarms_per_hour=100) == pytest.approx(100, abs=25)
    with pytest.raises(UsageError, match="not calibrated"):
        event_rule(network.changed(calibration=None), Strictness(recall=0.9))
    with pytest.raises(UsageError, match="only one"):
        Strictness(0.5, 0.9)


@pytest.mark.parametrize("scores", [[], [0.9], [0.2, 0.9], [0.5, 0.5]])
def test_next_to_no_evidence_still_calibrates_and_promises_no_certainty(scores):
    truth = VideoTruth("")
    truth.add(0, 2, "x", "")
    predicted = Predicted(np.array([[0.0, 2], [5, 7]])[: len(scores)], np.array(scores), ["x"] * len(scores))
    calibration = calibrate({"a": truth}, {"a": predicted}, 0.01, True)
    assert 0 < calibration.classes["x"].threshold < 1
    assert (calibration.chances(np.array(scores)) < 0.7).all()


def test_folds_with_less_data_vouch_for_a_little_more_at_high_scores(network):
    from_halves, scores = calibrate(*overconfident(0), 3, True, trained_share=0.5), np.array([0.1, 0.9])
    added = from_halves.chances(scores) - network.calibration.chances(scores)
    assert added[0] == pytest.approx(0)
    assert 0 < added[1] < 0.06


def test_where_held_out_events_leave_a_gap_the_threshold_lies_low_in_it():
    """Repeats of a found action are wrong at scores that no distinct event has, which must not raise the bar."""
    segments = np.array([[1.0, 2], [1.1, 2.1], [5, 6]])
    (truth := VideoTruth("")).add(1, 2, "x", "")
    truths = dict.fromkeys(map(str, range(20)), truth)
    predictions = dict.fromkeys(truths, Predicted(segments, np.array([0.5, 0.15, 0.02]), ["x"] * 3))
    calibration = calibrate(truths, predictions, 1, True)
    assert calibration.classes["x"].threshold == pytest.approx(0.15)
    assert calibration.chances(np.array(0.02)) < 0.15 < calibration.chances(np.array(0.3))


@pytest.fixture
def files(tmp_path):
    """Of three falls, one is found, one is taken for the other class and one is missed. One event is false."""
    rows = ["a,10,12,fall", "a,20,22,fall", "b,5,7,fall", f"b,30,34,{HOSTILE}", "calm,,,"]
    saved(tmp_path, "\n".join(["video,start,end,label", *rows]))
    found = {
        "a": [(10.25, 11.5, 0.9, "fall", True), (20, 22, 0.8, HOSTILE, True)],
        "b": [(30, 34, 0.85, HOSTILE, True), (5, 7, 0.2, "fall", False)],
        "calm": [(1, 3, 0.6, "fall", True)],
    }
    entries = {name: list(itertools.starmap(result_entry, each)) for name, each in found.items()}
    saved(tmp_path, results_json(entries, describe_run(["f"], dict.fromkeys(found, VideoFacts(600)), [])), "p.json")
    return ("abn-train", "evaluate", "--annotations", tmp_path / "labels.csv", "--predictions", tmp_path / "p.json")


def test_evaluate_counts_events_for_each_class(files):
    events = json.loads(run(*files, "--format", "json").stdout)["events"]
    fall = events["classes"]["fall"]
    expected = {"AP": 100 * (1 + 2 / 3) / 3, "precision": 50, "recall": 100 / 3, "F1": 40, "false_alarms_per_hour": 2}
    expected |= {"start_error_seconds": 0.25, "end_error_seconds": 0.5}
    assert {name: fall[name]["value"] for name in expected} == pytest.approx(expected)
    assert (fall["recall"]["low"], fall["recall"]["high"]) == (0, 50)
    assert (events["overall"]["F1"]["value"], events["overall"]["false_alarms_per_hour"]["value"]) == (50, 4)
    assert "33 (0-50)" in run(*files).stdout


def test_the_report_shows_the_mistakes_and_replaces_no_input(files, tmp_path):
    class Page(HTMLParser):
        tags, text = [], ""

        def handle_starttag(self, tag, _):
            self.tags.append(tag)

        def handle_data(self, data):
            self.text += data

    for _ in range(2):
        run(*files, "--report", tmp_path / "report.html")
    (page := Page()).feed((tmp_path / "report.html").read_text())
    text = " ".join(page.text.split())
    assert ("script" in page.tags, page.tags.count("polyline")) == (False, 2)
    assert f"missed 1 {HOSTILE} 1 2 fall 1 1 1 nothing 1 The worst of 2 misses fall in a, 20.0 to 22.0 s" in text
    assert "fall in b, 5.0 to 7.0 s; the best proposal for it scores 0.20" in text
    assert f"2 false alarms {HOSTILE} in a, 20.0 to 22.0 s; it scores 0.80" in text
    assert "input" in run(*files, "--report", tmp_path / "p.json", status=1).stderr
