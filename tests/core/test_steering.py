"""Words on made-up features, whose right answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abn_core.motion_channels import DOWN, MOTION_CHANNELS, SPEED, UP
from abn_core.presets import extractor_only
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline
from abn_core.words.looks import segment_embeddings
from abn_core.words.movements import movement_of
from abn_core.words.steering import EVENT_SCORE, Footage, Steering, as_phrase

WIDTH, NOTHING = 256, Candidates.joined([])


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


REFERENCE, WORDS, (ROOM,) = np.split(unit(np.random.default_rng(0).normal(size=(403, WIDTH))), [400, 402])


def footage(seconds, looks=(), flows=(), has_person=True):
    embeddings, motion = np.tile(ROOM, (10 * seconds, 1)), np.zeros((10 * seconds, MOTION_CHANNELS))
    for start, end, word in looks:
        embeddings[10 * start : 10 * end] += WORDS[word]
    for start, end, channel in flows:
        motion[10 * start : 10 * end, [channel, SPEED]] = 0.1, 0.15
    streams = {"embedding": unit(embeddings), "motion": motion, "has_person": np.full(10 * seconds, has_person)}
    return Footage(streams, Timeline(10 * seconds, 10, seconds), extractor_only("auto").extractor)


def events(words, shown, proposed=NOTHING, longest_seconds=300):
    found = Steering(words, WORDS, REFERENCE).steer(proposed, shown, Quota(5), longest_seconds)
    found = found.take(found.scores >= EVENT_SCORE)
    return sorted((*segment, words[index]) for segment, index in zip(found.segments.tolist(), found.class_indices))  # noqa: B905


def test_words_propose_what_the_head_did_not_and_refuse_what_it_did():
    proposed = Candidates(np.array([[50.0, 54]]), np.array([0.99]), np.zeros(1), np.zeros(1, int), np.ones(1))
    assert events(["a", "b"], footage(60), proposed) == []
    assert events(["a", "b"], footage(60, [(8, 16, 1), (32, 36, 0)]), proposed) == [(8, 16, "b"), (32, 36, "a")]


@given(st.integers(0, 30), st.integers(0, 100))
def test_a_score_does_not_depend_on_the_rest_of_the_video(lead_groups, tail_seconds):
    def best(start, seconds):
        shown = footage(seconds, [(start, start + 4, 0)])
        return Steering(["a", "b"], WORDS, REFERENCE).steer(NOTHING, shown, Quota(1), 300).scores[0]

    assert best(4 * lead_groups, 4 * lead_groups + 4 + tail_seconds) == pytest.approx(best(0, 4))


def test_no_run_is_longer_than_asked():
    assert [end - start for start, end, _ in events(["a", "b"], footage(24, [(0, 24, 0)]), longest_seconds=8)] == [
        8
    ] * 3


def test_down_is_told_from_up_and_needs_a_person():
    words, flows = ["SitDown", "someone stands up"], [(3, 5, DOWN), (9, 10, UP)]
    found = events(words, footage(14, flows=flows))
    assert [label for *_, label in found] == words
    np.testing.assert_allclose([each[:2] for each in found], [(3, 5), (9, 10)], atol=0.31)
    assert events(words, footage(14, flows=flows, has_person=False)) == []


@pytest.mark.parametrize(
    ("movement", "phrases"),
    [
        ("fall", "fall|A person falls|falling down|Falling (BW)|an elderly woman fell on the floor.|fall_down|a fall"),
        ("down", "sit down|SittingDown|a man sits down on a chair|crouching|lie down"),
        ("up", "stand up|someone is getting up from the bed"),
        (
            None,
            "waterfall|falling leaves|falls asleep|sitting|standing|a box falls|push-up|stand up comedy|triple jump",
        ),
    ],
)
def test_which_words_name_a_movement(movement, phrases):
    assert {phrase: movement_of(as_phrase(phrase)) for phrase in phrases.split("|")} == dict.fromkeys(
        phrases.split("|"), movement
    )


@given(st.lists(st.tuples(st.integers(0, 49), st.integers(1, 50)), min_size=1), st.integers(0, 9))
def test_a_segments_embedding_is_the_mean_of_its_rows(spans, seed):
    rows = np.random.default_rng(seed).normal(size=(50, 4)).astype(np.float16)
    segments = np.array([(start, min(50, start + length)) for start, length in spans])
    expected = [rows[start:end].astype(float).mean(axis=0) for start, end in segments]
    np.testing.assert_allclose(
        segment_embeddings(rows, Timeline(50, 1, 50), segments), unit(np.array(expected)), atol=1e-4
    )
