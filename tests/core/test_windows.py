import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abn_core.config import Decoding, FeatureShape, NetworkConfig, TimeAxis
from abn_core.model.heads import Actions
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.proposals.search import propose
from abn_core.proposals.segments import temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline, plan_levels, plan_windows, reach_seconds

durations = st.floats(0.05, 400)
kinds = st.sampled_from(["rescaled", "windows", "pyramid"])


def network(kind, candidates="all"):
    return NetworkConfig(
        inputs=FeatureShape(environment=1),
        boundary=BoundaryConfig(window_steps=32, max_duration_steps=32),
        time_axis=TimeAxis(kind=kind, step_seconds=0.25),
        decoding=Decoding(candidates=candidates),
    )


def timeline(seconds, rate=5.0):
    return Timeline(max(1, round(seconds * rate)), rate, seconds)


@given(durations, kinds)
def test_each_level_owns_every_moment_once_and_stays_inside_the_video(seconds, kind):
    for level in map(list, plan_levels(seconds, network(kind))):
        edges = [each.owned_seconds for each in level]
        assert [low for low, _ in edges] + [np.inf] == [-np.inf] + [high for _, high in edges]
        assert level[0].start_seconds == 0
        assert abs(level[-1].end_seconds - seconds) < 1e-5 or (kind == "windows" and len(level) == 1)


@given(durations, kinds, st.floats(0.5, 10))
def test_resampling_a_clock_gives_each_steps_own_time(seconds, kind, rate):
    line = timeline(seconds, rate)
    clock = (np.arange(line.snippets) + 0.5) / rate
    for window in plan_windows(seconds, network(kind))[-3:]:
        rows, weights = line.resampling(window)
        centres = window.start_seconds + (np.arange(window.steps) + 0.5) * window.step_seconds
        expected = np.where(centres <= seconds, np.clip(centres, clock[0], clock[-1]), 0)
        np.testing.assert_allclose(weights @ clock[rows], expected, atol=0.5 / rate + 1e-3)


@given(st.floats(3, 300), st.floats(0, 0.9), st.floats(0.02, 1), st.sampled_from(["peaks", "all"]))
def test_perfect_maps_decode_to_the_action_wherever_it_lies(seconds, start_share, length_share, candidates):
    start = start_share * (seconds - 2)
    action = np.array([[start, start + max(2, length_share * (seconds - start))]])
    config = network("pyramid", candidates)
    windows = iter(plan_windows(seconds, config))

    def boundary(inputs):
        batch = [next(windows) for _ in inputs["features"]]
        labels = [config.head.targets(Actions.unnamed(action).in_steps_of(each)) for each in batch]
        maps = {name: np.stack([each[name] for each in labels]) for name in ("start", "end", "iou")}
        return maps | {"confidence": np.stack([maps["iou"]] * 2, axis=1)}

    found, curves = propose(
        boundary, np.zeros((timeline(seconds).snippets, 1), np.float32), timeline(seconds), config, Quota(10)
    )
    assert temporal_iou(action, found.segments).max() > 0.75
    assert 0 <= found.segments.min() <= found.segments.max() <= seconds
    assert (np.diff(curves.seconds) > 0).all()


def test_cutting_the_pool_on_a_long_video_keeps_the_same_proposals(monkeypatch):
    def best(quota):
        random = np.random.default_rng(0)

        def boundary(inputs):
            shapes = {"start": (32,), "end": (32,), "confidence": (2, 32, 32)}
            return {name: random.random((len(inputs["features"]), *shape)) for name, shape in shapes.items()}

        found = propose(boundary, np.zeros((3000, 1), np.float32), timeline(600), network("pyramid"), quota)[0]
        return np.c_[found.segments, found.scores]

    whole = best(Quota(400))
    monkeypatch.setattr("abn_core.proposals.pools._MIN_POOL", 2000)
    np.testing.assert_array_equal(best(Quota(10)), whole[:10])
    np.testing.assert_array_equal(best(Quota(1, whole[299, 2])), whole[:300])


@given(durations, kinds, st.floats(1, 60))
def test_no_proposal_is_longer_than_asked_and_every_moment_has_some(seconds, kind, longest):
    config = network(kind).changed(time_axis={"max_window_seconds": longest, "max_segment_seconds": longest})
    maps = {"start": np.ones(32), "end": np.ones(32), "confidence": np.ones((2, 32, 32))}
    config = config.changed(decoding={"candidates": "peaks"})
    segments = np.concatenate(
        [config.head.candidates(maps, each, seconds).segments for each in plan_windows(seconds, config)]
    )
    assert min(longest, seconds, 4) * 0.7 <= np.diff(segments).max() <= longest + 1e-5
    moments = np.linspace(0, seconds, 20)[:, None]
    assert ((segments[:, 0] <= moments) & (moments <= segments[:, 1])).any(axis=1).all()


@given(
    st.sampled_from(["rescaled", "windows", "pyramid", "levels"]), st.floats(2, 60), st.floats(0.1, 1), st.floats(0, 1)
)
def test_every_length_up_to_the_stated_one_can_be_proposed_anywhere(kind, longest_seconds, share, place):
    config = network(kind).changed(time_axis={"max_segment_seconds": longest_seconds})
    assert reach_seconds(config) == longest_seconds or kind == "windows"
    start = 100 + 100 * place
    action = np.array([[start, start + share * reach_seconds(config)]])
    misses = []
    for window in plan_windows(400, config):
        segments, _, is_proposed = window.place(np.argwhere(np.tri(33, k=-1).T), 400)
        errors = np.abs(segments[is_proposed] - action).max(axis=1)
        misses.append(errors.min(initial=np.inf) / window.step_seconds)
    assert min(misses) <= 1
