"""The detection head: its targets, its decoding, and what `fit` makes of made-up features."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from abn_core.config import NetworkConfig
from abn_core.formats.annotations import read_annotations
from abn_core.formats.checkpoint import read_config, read_split
from abn_core.formats.features import FeatureHeader, write_features
from abn_core.model.heads import NO_CLASS, Actions, Lengths
from abn_core.model.heads.detection import DetectionHead
from abn_core.model.heads.detection.settings import anchors
from abn_core.model.heads.detection.targets import window_targets
from abn_core.model.network import Network, load_network
from abn_core.presets import extractor_only
from abn_core.proposals.events import EventRule, mark_events
from abn_core.proposals.search import propose
from abn_core.proposals.segments import temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline, plan_windows
from abn_core.training import fit as fitting
from abn_core.training import folds
from abn_core.training.fit import fit
from abn_core.training.predict import PredictOptions, predict_from_checkpoint
from abn_core.training.pretrained import PRETRAINED_HEAD, with_pretrained_weights
from abn_core.training.splitting import FitOptions
from support.helpers import saved

RATE, CHANNELS = 5, {"tap": 0, "talk": 1, "walk": 2}


def sized(**action_seconds):
    lengths = Lengths({name: np.array(each, float) for name, each in action_seconds.items()}, np.array([600.0]), 10)
    sections = DetectionHead.sized(lengths)
    sections["boundary"]["kind"] = "detection"
    return NetworkConfig.parse(sections | {"inputs": {"environment": 4}, "classes": tuple(action_seconds)}, "test")


def perfect_maps(network, window, actions):
    targets = window_targets(actions.in_steps_of(window), window.steps, len(network.classes))
    maps = {name: targets[name] for name in ("start", "end", "presence", "distances")}
    return maps | {"class_scores": targets["classes"]}


@given(st.floats(0.3, 300), st.floats(0, 1), st.floats(0, 400))
def test_any_action_from_a_third_of_a_second_to_five_minutes_is_decoded_once_wherever_it_lies(seconds, place, spare):
    network, duration = sized(blink=[0.3], shift=[300]), seconds + spare
    actions = Actions(np.array([[place * spare, place * spare + seconds]]), np.array([1]))
    pool = network.head.new_pool(Quota(5))
    for window in plan_windows(duration, network):
        start, end = actions.segments[0]
        if window.start_seconds <= start and end <= window.end_seconds:  # elsewhere it is taught in part or not at all
            pool.add(perfect_maps(network, window, actions), window, duration)
    found = pool.best()
    rows = zip(*found.segments.T, found.scores, found.class_indices.tolist(), strict=True)
    events = found.take(np.array(mark_events(rows, EventRule(0.3, {}, True)), bool))
    assert events.class_indices.tolist() == [1]
    np.testing.assert_allclose(events.segments, actions.segments, atol=0.08 * seconds + 0.03)


def doubtful_proposals(seed, quota, longest_seconds=None):
    """From a network that half sees three actions in 40 s."""
    network = sized(jump=[2, 3], run=[3]).changed(time_axis={"max_segment_seconds": longest_seconds})
    random, pool = np.random.default_rng(seed), network.head.new_pool(quota)
    actions = Actions(np.array([[0, 3], [17, 19.5], [37, 40]]), np.array([0, 1, 0]))
    for window in plan_windows(40, network):
        maps = perfect_maps(network, window, actions)
        maps["class_scores"] = maps["class_scores"] * random.uniform(0.3, 0.6, maps["class_scores"].shape)
        pool.add(maps, window, 40)
    return pool.best(), actions.segments


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 40), st.floats(2, 8))
def test_a_short_list_is_the_top_of_a_long_one_and_keeps_to_the_limits(seed, count, longest_seconds):
    few, many = (doubtful_proposals(seed, Quota(each), longest_seconds)[0] for each in (count, 60))
    np.testing.assert_array_equal(few.segments, many.segments[:count])
    np.testing.assert_array_equal(few.scores, many.scores[:count])
    lengths = np.diff(many.segments)
    assert ((lengths > 0) & (lengths <= longest_seconds)).all()
    assert ((many.segments >= 0) & (many.segments <= 40)).all()


def test_alternatives_cover_edges_that_the_network_misplaced_and_rank_below_its_detections():
    found, seen = doubtful_proposals(0, Quota(60))
    assert temporal_iou(seen, found.segments[:3]).max(axis=1).min() > 0.9
    assert found.scores[3] < found.scores[2] / 3
    really = seen + np.array([0.4, -0.3])
    assert temporal_iou(really, found.segments[:3]).max() < 0.8
    assert temporal_iou(really, found.segments).max(axis=1).min() > 0.85


def test_no_window_depends_on_the_length_of_the_video():
    network = sized(blink=[0.3], shift=[300])
    steps = [{window.step_seconds for window in plan_windows(seconds, network)} for seconds in (2, 47.3, 5000)]
    assert steps[0] == {0.1}
    assert steps[0] < steps[1] < steps[2]
    silent = perfect_maps(network, plan_windows(2, network)[0], Actions.unnamed(np.zeros((0, 2))))
    found, _ = propose(
        lambda inputs: {name: each[None] for name, each in silent.items()},
        np.zeros((1, 4)),
        Timeline(1, 10, 0.04),
        network,
        Quota(5),
    )
    assert not found.scores.any()


def test_doubtful_footage_is_taught_as_neither_action_nor_background():
    actions = Actions(np.array([[4.0, 12], [30, 40], [60, 90]]), np.array([0, NO_CLASS, 1]), np.array([[18.0, 24]]))
    targets, (centres, _) = window_targets(actions, 64, 2), anchors(64)
    is_doubtful = [(low < centres) & (centres < high) for low, high in ((18, 24), (30, 40), (60, 90))]
    np.testing.assert_array_equal(targets["counted_anchors"], ~np.any(is_doubtful, axis=0))
    assert targets["classes"].sum(axis=0).tolist()[1] == 0
    assert targets["distances"][is_doubtful[1]].any()  # an unlabelled segment still teaches its boundaries


def write_video_features(folder, name, seconds, actions, seed):
    values = np.random.default_rng(seed).normal(0, 0.3, (seconds * RATE, 6)).astype(np.float32)
    for start, end, label in actions:
        values[round(start * RATE) : round(end * RATE), CHANNELS[label]] += 3
    np.save(folder / f"{name}.npy", values)
    annotations = [{"segment": [start, end], "label": label} for start, end, label in actions]
    return {"duration": seconds, "annotations": annotations}


def everyday(start):
    """A span with two labels, one that overlaps another class, and a very short one."""
    spans = [(0, 3, "talk"), (0, 3, "walk"), (5, 8, "walk"), (6.6, 9.6, "talk"), (12, 12.4, "tap")]
    return [(start + first, start + last, label) for first, last, label in spans]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("detection") / "features").mkdir()
    plans = {f"v{index}": ("training", 18, everyday(index) if index else []) for index in range(6)}
    plans |= {"short": ("testing", 15, everyday(1)), "long": ("testing", 300, everyday(201))}
    plans |= {"calm": ("testing", 120, [])}
    database = {
        name: {"subset": subset} | write_video_features(folder, name, seconds, actions, seed)
        for seed, (name, (subset, seconds, actions)) in enumerate(plans.items())
    }
    saved(folder.parent, json.dumps({"database": database}), "annotations.json")
    saved(folder.parent, "[boundary]\nwidth = 24\ndropout = 0.1\n[training]\nlearning_rate = 0.006", "small.toml")
    return folder.parent


def trained(folder, name, **training):
    options = FitOptions(str(folder / "small.toml"), training=training)
    fit(folder / "features", folder / "annotations.json", folder / name, options)
    return folder / name


def test_overlapping_and_short_actions_are_events_whatever_the_length_of_the_video(folder):
    checkpoint, annotations = trained(folder, "model"), read_annotations(folder / "annotations.json")
    assert len(read_split(checkpoint).training) == 6
    assert read_config(checkpoint).network.calibration.segments == 25
    found, scores = predict_from_checkpoint(checkpoint, folder / "features", annotations, PredictOptions()).videos, []
    assert not found["calm"].is_event.any()
    for name in ("short", "long"):
        events, truth = found[name].events(), annotations.videos[name]
        rows = sorted(zip(events.labels, events.segments.tolist(), events.scores, strict=True))
        expected = sorted(zip(truth.labels, truth.segments.tolist(), strict=True))
        assert [row[0] for row in rows] == [row[0] for row in expected]
        np.testing.assert_allclose([row[1] for row in rows], [row[1] for row in expected], atol=0.35)
        scores.append([row[2] for row in rows])
    np.testing.assert_allclose(*scores, atol=0.15)


def test_a_run_that_stops_inside_a_fold_resumes_to_the_same_model(folder, monkeypatch):
    whole, calls, predictions = trained(folder, "whole", epochs=2), [], folds.held_out_predictions

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return predictions(*arguments)

    monkeypatch.setattr(folds, "held_out_predictions", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained(folder, "broken", epochs=2)
    for _ in range(2):  # the second finds it finished
        broken = trained(folder, "broken", epochs=2)
        assert len(calls) == 10  # two epochs of three folds, the broken one again, and each fold's best
        for name in ("config.json", "model.safetensors"):
            assert (broken / name).read_bytes() == (whole / name).read_bytes()
    assert not (broken / folds.FOLDS_FOLDER).exists()


def test_fine_tuning_keeps_the_network_and_calibrates_anew(folder, tmp_path):
    source = trained(folder, "whole", epochs=2)
    renamed = saved(tmp_path, (folder / "annotations.json").read_text().replace("talk", "walk"), "two.json")
    shutil.copytree(folder / "features", tmp_path / "features")
    fit(tmp_path / "features", renamed, tmp_path / "tuned", FitOptions(start_from=source, training={"epochs": 1}))
    network = read_config(tmp_path / "tuned").network
    assert (network.boundary.width, list(network.calibration.classes)) == (24, ["tap", "walk"])


@pytest.mark.parametrize("window_steps", [32, 64, 256])
def test_the_pretrained_head_fills_all_but_the_classifiers_of_a_network_that_it_suits(window_steps):
    shipped, extractor = load_network(PRETRAINED_HEAD), read_config(PRETRAINED_HEAD).extractor
    assert extractor == extractor_only("auto").extractor
    steps = dict.fromkeys(("window_steps", "max_duration_steps"), window_steps)
    own = Network(shipped.config.changed(classes=["a"], boundary=steps))
    started = with_pretrained_weights(own, extractor)
    assert torch.equal(started.boundary.embed.weight, shipped.boundary.embed.weight)
    assert not torch.equal(own.boundary.embed.weight, shipped.boundary.embed.weight)
    assert torch.equal(started.boundary.classifier.weight, own.boundary.classifier.weight)
    assert with_pretrained_weights(own, extractor_only("detr").extractor) is None
    assert with_pretrained_weights(Network(own.config.changed(boundary={"width": 96})), extractor) is None


def test_fit_starts_from_the_pretrained_head_when_its_folds_win(tmp_path, monkeypatch):
    shipped, random = read_config(PRETRAINED_HEAD), np.random.default_rng(0)
    header = FeatureHeader(extractor=shipped.extractor, duration_seconds=4)
    (tmp_path / "features").mkdir()
    for name in "ab":
        rows = random.random((40, shipped.network.inputs.environment), np.float32)
        streams = {"environment": rows, "agents": rows[:, None], "agent_scores": np.ones((40, 1), np.float32)}
        write_features(tmp_path / f"features/{name}.safetensors", streams, header)
    labels = saved(tmp_path, "video,start,end,label,subset\na,1,2,x,training\nb,2,3,x,training\n")
    monkeypatch.setattr(fitting, "TIE_POINTS", -101)
    fit(tmp_path / "features", labels, tmp_path / "model", FitOptions(training={"epochs": 1}))
    tuned, source = load_network(tmp_path / "model"), load_network(PRETRAINED_HEAD)
    weights = torch.stack([each.boundary.embed.weight.flatten() for each in (tuned, source)])
    assert 0.2 < torch.corrcoef(weights)[0, 1] < 1  # a fresh head would give 0
    assert tuned.config.calibration.segments == 2
