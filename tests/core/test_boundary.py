from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abn_bench.baselines.dense import DenseBoundary, looped_soft_nms
from abn_core.config import Decoding, FeatureShape, NetworkConfig
from abn_core.model.heads import Actions
from abn_core.model.heads.boundary.decoding import decode_window
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.model.heads.boundary.similarity import SimilarityCues
from abn_core.model.heads.boundary.targets import window_labels
from abn_core.model.importing import converted_weights, import_checkpoint
from abn_core.model.network import Network, load_network
from abn_core.model.weights import load_every_key
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.segments import temporal_iou
from abn_core.proposals.suppression import Quota, suppress
from abn_core.proposals.windows import Window


def test_reproduces_mmaction2(shared, tmp_path):
    weights = {key: torch.tensor(value) for key, value in np.load(shared / "oracles/bmn/weights.npz").items()}
    expected = np.load(shared / "oracles/bmn/expected.npz")
    torch.save({"state_dict": weights}, tmp_path / "bmn.pth")
    import_checkpoint(tmp_path / "bmn.pth", tmp_path / "bmn", None, None, with_extractor=False)
    network = load_network(tmp_path / "bmn")
    maps = network.boundary(torch.tensor(expected["features"])[None])
    maps = {name: value[0].detach().numpy() for name, value in maps.items()}
    for name, values in maps.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4)

    labels = window_labels(Actions.unnamed(100 * expected["truth"].astype(float)), 100, 100)
    for name in ("start", "end", "iou"):
        np.testing.assert_allclose(labels[name], expected[f"label_{name}"], atol=1e-4)

    found = decode_window(maps, Window(0, 1, 100), 100, network.config.decoding)
    assert (found.segments[:, 1] == 100).any(), "unlike mmaction2, we can propose the video's end"
    found = found.take(found.segments[:, 1] < 100)
    kept, scores = suppress(found, network.config.decoding, Quota(100))
    np.testing.assert_allclose(np.c_[found.segments[kept], scores], expected["proposals"], atol=1e-4)


@given(st.integers(8, 26), st.floats(0, 1), st.integers(2, 9), st.integers(0, 1000))
def test_factored_form_equals_dense_form_with_its_gradients(steps, share, bins, seed):
    torch.manual_seed(seed)
    sizes = {"temporal_width": 8, "matching_width": 6, "map_width": 5, "bins": bins}
    config = BoundaryConfig(window_steps=steps, max_duration_steps=max(2, round(share * steps)), **sizes)
    dense, network = (
        DenseBoundary(12, config),
        Network(NetworkConfig(inputs=FeatureShape(environment=12), boundary=config)),
    )
    load_every_key(network, converted_weights(dense.state_dict()), "dense")
    features = (5 * torch.randn(2, steps, 12)).requires_grad_()
    ours, theirs = network.boundary.logits(features), dense.logits(features)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(each["confidence"].square().sum(), features)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def random_segments(seed, count):
    random = np.random.default_rng(seed)
    starts = random.uniform(0, 50, count)
    return np.c_[starts, starts + random.uniform(0.1, 30, count)], random.random(count)


@given(st.integers(0, 1000), st.integers(1, 60), st.floats(0, 0.7), st.integers(1, 80))
def test_soft_nms_equals_the_loop(seed, count, low_iou, top_k):
    (segments, scores), decoding = random_segments(seed, count), Decoding(low_iou=low_iou)
    lengths = np.diff(segments)[:, 0] / 80
    with mock.patch("abn_core.proposals.suppression._BLOCK", 7):
        kept, final = suppress(Candidates(segments, scores, lengths, scores, scores), decoding, Quota(top_k))
    expected = np.array(looped_soft_nms(np.c_[segments, scores, lengths].tolist(), decoding, top_k))
    assert len(kept) == min(count, top_k)
    np.testing.assert_allclose(np.c_[segments[kept], final], expected[:, :3])


@given(st.integers(0, 1000))
def test_hard_nms_drops_exactly_what_a_better_segment_covers(seed):
    segments, scores = random_segments(seed, 50)
    kept, final = suppress(
        Candidates(segments, scores, scores, scores, scores), Decoding(suppression="hard"), Quota(100)
    )
    covered = ((temporal_iou(segments, segments[kept]) > 0.65) & (scores[:, None] < final)).any(axis=1)
    assert sorted(kept) == np.flatnonzero(~covered).tolist()
    np.testing.assert_array_equal(final, scores[kept])


@pytest.mark.parametrize("suppression", ["soft", "coverage"])
@pytest.mark.parametrize("segments", [[], [[0, 16]], [[3.2, 3.3]]])
def test_loss_is_finite_without_positives_or_negatives(segments, suppression):
    network = NetworkConfig(
        inputs={"environment": 4},
        boundary={"window_steps": 16, "max_duration_steps": 8},
        decoding={"suppression": suppression},
    )
    labels = network.head.targets(Actions(np.reshape(segments, (-1, 2)), np.zeros(len(segments), int)))
    shapes = {"start": (1, 16), "end": (1, 16), "confidence": (1, 2, 8, 16), "class_logits": (1, 16, 3)}
    logits = {name: torch.full(shape, 50.0, requires_grad=True) for name, shape in shapes.items()}
    total = sum(network.head.losses(logits, {name: torch.tensor(each)[None] for name, each in labels.items()}).values())
    total.backward()
    assert 0 < total < np.inf
    assert all(each.grad.isfinite().all() for each in logits.values())


def test_similarity_cues_single_out_a_block_and_ignore_what_it_shows():
    torch.manual_seed(0)
    features = torch.randn(1, 1, 32).repeat(1, 24, 1)
    features[:, 8:16] = torch.randn(32)
    steps, cells = SimilarityCues(24, 16)(features)
    inside, before, after, _ = cells[0].unbind(dim=-1)
    contrast = before + after - inside
    assert contrast[8, 7] >= contrast.max() - 1e-3
    assert steps[0, :, 0].topk(4).indices.sort().values.tolist() == [7, 8, 15, 16]
    torch.testing.assert_close(SimilarityCues(24, 16)(3 - features.flip(2))[1], cells, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["released", "context"])
def test_an_ambiguous_segment_is_taught_neither_as_action_nor_as_background(kind):
    head = NetworkConfig(
        inputs={"environment": 4}, boundary={"kind": kind, "window_steps": 32, "max_duration_steps": 16}
    ).head

    def gradients(ambiguous):
        targets = head.targets(Actions(np.array([[2.0, 8.0]]), np.zeros(1, int), np.reshape(ambiguous, (-1, 2))))
        logits = {name: torch.zeros(1, *shape, requires_grad=True) for name, shape in head.output_shapes().items()}
        sum(head.losses(logits, {name: torch.tensor(each)[None] for name, each in targets.items()}).values()).backward()
        start, confidence = logits["start"].grad[0], logits["confidence"].grad[0, 1]
        return np.sign([start[20], confidence[5, 20], start[2], confidence[5, 2], start[13]]).tolist()

    assert gradients([]) == [1, 1, -1, -1, 1]
    assert gradients([20, 26]) == [0, 0, -1, -1, 1]
