import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abn_core.config import Decoding, NetworkConfig
from abn_core.errors import AbnError
from abn_core.model.heads import Actions
from abn_core.model.heads.boundary.coverage import CoveragePool
from abn_core.model.heads.boundary.targets import window_labels
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window, plan_windows

STEPS = 12
DECODING = Decoding(suppression="coverage", density_power=1)


def maps_of(density):
    return {"confidence": np.stack([0 * density, density]).astype(np.float32)}


def best_of(density, top_k, min_score=np.inf):
    pool = CoveragePool(DECODING, Quota(top_k, min_score))
    pool.add(maps_of(density), Window(0, 1, STEPS), STEPS)
    return pool.best()


def density_of(*segments):
    return window_labels(Actions.unnamed(np.array(segments, float)), STEPS, STEPS)["density"]


def exhaustive_choice(windows, densities, seconds, durations, top_k):
    """Every gain of every window afresh for each proposal."""
    cells = np.array([(a, b) for a in range(STEPS) for b in range(a + 1, min(STEPS, a + durations) + 1)])
    chosen = np.zeros((0, 3))
    for _ in range(top_k):
        offers = []
        for window, density in zip(windows, densities, strict=True):
            segments, is_inside, is_owned = window.place(cells, seconds)
            earned = recall_credit(temporal_iou(chosen[:, :2], segments)).max(axis=0, initial=0)
            added = np.maximum(recall_credit(temporal_iou(segments[is_owned], segments)) - earned, 0)
            gains = added @ (density[cells[:, 1] - cells[:, 0] - 1, cells[:, 0]] * is_inside)
            offers.append(np.c_[segments[is_owned], 1 - np.exp(-gains)])
        offers = np.concatenate(offers)
        chosen = np.r_[chosen, offers[[offers[:, 2].argmax()]]]
    return chosen


@settings(max_examples=15)
@given(st.integers(0, 1000), st.floats(0.1, 60), st.integers(6, STEPS))
def test_the_lazy_choice_equals_the_exhaustive_one(seed, seconds, durations):
    network = NetworkConfig(
        inputs={"environment": 1},
        boundary={"window_steps": STEPS, "max_duration_steps": durations},
        time_axis={"kind": "pyramid", "step_seconds": 1},
    )
    windows, pool = plan_windows(seconds, network), CoveragePool(DECODING, Quota(15))
    densities = np.random.default_rng(seed).random((len(windows), durations, STEPS)) ** 6 / 5
    for window, density in zip(windows, densities, strict=True):
        pool.add(maps_of(density), window, seconds)
    found, expected = pool.best(), exhaustive_choice(windows, densities, seconds, durations, 15)
    np.testing.assert_allclose(np.c_[found.segments, found.scores], expected, atol=1e-5)


def test_a_sure_action_takes_one_proposal_and_a_doubtful_one_the_next():
    found = best_of(density_of((2, 8)) + 0.01 * density_of((9, 11)), top_k=10)
    assert found.segments.tolist() == [[2, 8], [9, 11]]
    np.testing.assert_allclose(found.scores, 1 - np.exp([-1, -0.01]), rtol=1e-5)


def test_the_best_is_returned_even_under_the_bar():
    assert best_of(0.01 * density_of((2, 8), (9, 11)), top_k=1, min_score=0.5).scores.shape == (1,)
    assert best_of(np.zeros((STEPS, STEPS)), top_k=10).scores.tolist() == [0]


@given(st.floats(0, 5), st.floats(7, STEPS))
def test_an_actions_label_is_one_unit_centred_on_it(start, end):
    density, (lengths, starts) = density_of((start, end)), np.indices((STEPS, STEPS))
    moments = [density.sum(), (density * starts).sum(), (density * (starts + lengths + 1)).sum()]
    np.testing.assert_allclose(moments, [1, start, end], atol=1e-4)


def test_a_window_too_long_for_coverage_is_refused():
    with pytest.raises(AbnError, match="window_steps is at most 64"):
        NetworkConfig.parse({"inputs": {"environment": 1}, "decoding": {"suppression": "coverage"}}, "mine.toml")
