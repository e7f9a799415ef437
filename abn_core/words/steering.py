"""Lets words decide what is proposed: they add segments of their own, and score those of the head anew."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from abn_core.calibration import chance_of
from abn_core.config import Decoding, ExtractorConfig, NetworkConfig
from abn_core.motion_channels import MOTION_CHANNELS
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.suppression import Quota, suppress
from abn_core.proposals.windows import Timeline
from abn_core.stages import Arrays
from abn_core.words.looks import Looks, segment_embeddings, shares
from abn_core.words.movements import MOVEMENTS, Movements, movement_of, movement_windows

EVENT_SCORE = 0.4
LONGEST_SECONDS = 300.0
MOVEMENT_STREAMS = ("environment", "agent_scores")

_EVEN_STANDING, _STANDING_SLOPE = 2.3, 1.5  # at the first, a word is as likely to fit as not
_RIVAL_SLOPE = 0.7  # how fast a word loses for standing below another
_HEAD_POWER, _NEIGHBOUR_SECONDS = 0.15, 4.0
_RUN_SCORE = 0.2  # as if from the head
_MOVING_WEIGHT = 0.9  # below that of a segment which the head is sure of too
_SUREST = 0.8  # about the share of the best matches that are also rightly placed
_LEAST_MOVEMENT = 0.03
_WORDS_PER_SEGMENT = 2
_SUPPRESSION = Decoding(alpha=0.7, low_iou=0, high_iou=0)
_AT_ONCE = 1024

Kinds = dict[str, np.ndarray]  # the words that each movement judges, and under "" those that their looks do


def as_phrase(word: str) -> str:
    """`BasketballDunk` and `sit_down`, as people would say them."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_", " ", word).lower()


def wide_search(network: NetworkConfig) -> tuple[NetworkConfig, Quota]:
    """What words need of the head: its own scores, and also proposals that it doubts, as they may lift one."""
    return network.model_copy(update={"calibration": None}), Quota(100, min_score=0.05)


def word_streams(streams: Arrays) -> Arrays:
    """With the environment and the persons cut down to what words are judged on."""
    kept = {name: array for name, array in streams.items() if name not in MOVEMENT_STREAMS}
    if "environment" in streams:
        kept["motion"] = streams["environment"][:, -MOTION_CHANNELS:].copy()
    if "agent_scores" in streams:
        kept["has_person"] = streams["agent_scores"][:, 0] > 0
    return kept


@dataclass(frozen=True)
class Footage:
    """A video's `word_streams`. Those of a live source lack its first `dropped` snippets, which are whole groups."""

    streams: Arrays
    timeline: Timeline
    extractor: ExtractorConfig
    dropped: int = 0

    @cached_property
    def key_rows(self) -> np.ndarray:
        """One embedding for each group of snippets."""
        return self.streams["embedding"][:: self.extractor.group_snippets].astype(np.float32)

    @cached_property
    def movements(self) -> Movements | None:
        if not self.extractor.backbone.motion or "motion" not in self.streams:
            return None
        return Movements(self.streams["motion"], self.streams.get("has_person"), self.timeline.snippets_per_second)

    def embeddings_of(self, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ones, and which is each segment's: many segments hold the same key frames.

        A segment that holds none takes the nearest. Otherwise one just outside may show something else.
        """
        group, timeline = self.extractor.group_snippets, self.timeline
        in_groups = segments * timeline.snippets_per_second / group  # a key frame lies in its group's middle
        spans = np.rint(in_groups)
        is_between = spans[:, 0] == spans[:, 1]
        spans[is_between] = np.floor(in_groups[is_between].mean(axis=1, keepdims=True)) + np.array([0, 1])
        groups = Timeline(math.ceil(timeline.snippets / group), 1, 0)
        _, distinct, own = np.unique(spans @ (1, 1j), return_index=True, return_inverse=True)  # quicker than by rows
        return segment_embeddings(self.key_rows, groups, spans[distinct], self.dropped // group), own

    def windows_of(self, segments: np.ndarray) -> np.ndarray:
        windows = self.timeline.spans(segments) - self.dropped
        return np.maximum(windows, (0, 1))

    def seconds_of(self, windows: np.ndarray) -> np.ndarray:
        return np.minimum((windows + self.dropped) / self.timeline.snippets_per_second, self.timeline.duration_seconds)


def _weights(segments: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The head knows better which of some neighbouring segments is the action than whether any is."""
    order = np.argsort(segments.mean(axis=1))
    middles, nearby_best = segments[order].mean(axis=1), np.zeros(len(order))
    reach = middles.searchsorted(middles[:, None] + (-_NEIGHBOUR_SECONDS, _NEIGHBOUR_SECONDS))  # [n, 2]
    nearby_best[order] = np.maximum.reduceat(np.append(scores[order], 0), reach.ravel())[::2]
    return nearby_best**_HEAD_POWER * scores / (nearby_best + 1e-30)


def _moving(footage: Footage, movement: str, longest_seconds: float) -> np.ndarray:
    """Segments that may hold it; the likeliest, if none does."""
    assert footage.movements
    rate = footage.timeline.snippets_per_second
    windows = movement_windows(footage.dropped, footage.timeline.snippets, rate) - footage.dropped
    windows = windows[np.diff(windows)[:, 0] <= longest_seconds * rate]
    blocks = np.split(windows, range(_AT_ONCE, len(windows), _AT_ONCE))
    chances = np.concatenate([footage.movements.chances(movement, block) for block in blocks])
    return footage.seconds_of(windows[chances >= min(_LEAST_MOVEMENT, chances.max(initial=0))])


class Steering:
    def __init__(self, words: Sequence[str], embeddings: np.ndarray, reference: np.ndarray | None) -> None:
        self._embeddings, self._reference, self._looks = embeddings, reference, Looks(embeddings, reference)
        self._movement_of_word = np.array([movement_of(as_phrase(word)) or "" for word in words])

    def _kinds(self, footage: Footage) -> Kinds:
        kinds = self._movement_of_word if footage.movements else np.full(len(self._embeddings), "")
        return {kind: np.flatnonzero(kinds == kind) for kind in ("", *MOVEMENTS) if kind in kinds}

    def _runs(self, footage: Footage, words: np.ndarray, longest_seconds: float) -> np.ndarray:
        """Stretches that look like one of these words."""
        group, looks = footage.extractor.group_snippets, Looks(self._embeddings[words], self._reference)
        longest_rows = max(1, int(longest_seconds * footage.timeline.snippets_per_second / group))
        return footage.seconds_of(group * looks.runs(footage.key_rows, longest_rows))

    def _named(self, footage: Footage, segments: np.ndarray, weights: np.ndarray, kinds: Kinds) -> Candidates:
        """Each segment under the words that fit it best."""
        rows, own = footage.embeddings_of(segments)
        standings, word_shares = self._looks.standings(rows)[own], shares(self._looks.cosines(rows))[own]  # [n, words]
        fits = np.zeros(standings.shape)
        for kind, words in kinds.items():
            best = standings[:, words].max(axis=1, keepdims=True)
            if kind and footage.movements:
                fit = footage.movements.chances(kind, footage.windows_of(segments))[:, None]
            else:
                fit = chance_of(_STANDING_SLOPE * (best - _EVEN_STANDING))
            fits[:, words] = fit * np.exp(_RIVAL_SLOPE * (standings[:, words] - best))
        count = min(_WORDS_PER_SEGMENT, sum(map(len, kinds.values())))
        places = np.arange(len(segments)).repeat(count)
        words = np.argpartition(-fits, count - 1, axis=1)[:, :count].ravel()
        scores = _SUREST * weights[places] * fits[places, words]
        return Candidates(segments[places], scores, np.zeros(len(places)), words, word_shares[places, words])

    def _all_named(
        self, footage: Footage, segments: np.ndarray, weights: np.ndarray, kinds: Kinds
    ) -> Iterator[Candidates]:
        in_time = np.argsort(segments[:, 0], kind="stable")  # so that each block reads only its part of the video
        for at in range(0, len(in_time), _AT_ONCE):
            block = in_time[at : at + _AT_ONCE]
            yield self._named(footage, segments[block], weights[block], kinds)

    def steer(self, proposed: Candidates, footage: Footage, quota: Quota, longest_seconds: float) -> Candidates:
        """Best first, with each one's word as its class. `proposed` are the head's, from a `wide_search`."""
        kinds = self._kinds(footage)
        runs = self._runs(footage, kinds[""], longest_seconds) if "" in kinds else np.zeros((0, 2))
        segments = np.concatenate([proposed.segments, runs])
        weights = _weights(segments, np.concatenate([proposed.scores, np.full(len(runs), _RUN_SCORE)]))
        parts = list(self._all_named(footage, segments, weights, kinds))
        for kind in sorted(kinds.keys() - {""}):
            moving = _moving(footage, kind, longest_seconds)
            parts += self._all_named(footage, moving, np.full(len(moving), _MOVING_WEIGHT), {kind: kinds[kind]})
        named = Candidates.joined(parts)
        kept, scores = suppress(named, _SUPPRESSION, quota, by_class=True)
        return replace(named.take(kept), scores=scores)
