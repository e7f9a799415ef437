"""Names segments: with a checkpoint's own classes, or from words."""

import io
import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from cachetools import LRUCache

from abn_client.findings import Proposal
from abn_client.runners.base import Runner
from abn_core.config import NetworkConfig
from abn_core.errors import UsageError
from abn_core.formats.words import distinct_words, tokenize
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.events import EventRule, Strictness, event_rule
from abn_core.proposals.suppression import Quota
from abn_core.words.looks import Looks, segment_embeddings, shares
from abn_core.words.movements import movement_of
from abn_core.words.steering import (
    EVENT_SCORE,
    LONGEST_SECONDS,
    MOVEMENT_STREAMS,
    Footage,
    Steering,
    as_phrase,
    wide_search,
)

_SEGMENTS_AT_ONCE = 1024
_LIKELY_STANDING, _LIKELY_SHARE = 5.5, 0.5  # of a default name that is worth showing

Embeddings = Callable[[], np.ndarray]  # waits for the text stage, which runs beside the video's first batches


class Labels:
    """The model's own classes, if it has any."""

    streams: tuple[str, ...] = ()  # that a `Footage` must hold
    tell_actions_apart = True  # a name says which action it is, and is not just a caption

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def event_rule(self, network: NetworkConfig, wanted: Strictness) -> EventRule:
        return event_rule(network, wanted)

    def asked_of_head(self, network: NetworkConfig, quota: Quota) -> tuple[NetworkConfig, Quota]:
        return network, quota

    def proposals(
        self, found: Candidates, footage: Footage | None, quota: Quota, longest_seconds: float | None
    ) -> list[Proposal]:
        """Best first. `found` are the head's, as `asked_of_head`."""
        return self._as_proposals(found, found.class_indices, found.class_scores)

    def _as_proposals(self, found: Candidates, indices: np.ndarray, name_shares: np.ndarray) -> list[Proposal]:
        """An index of -1 leaves a segment without a name."""
        rows = zip(found.segments.tolist(), found.scores.tolist(), indices.tolist(), name_shares.tolist(), strict=True)
        return [
            Proposal(start, end, score, self.names[index], share)
            if self.names and index >= 0
            else Proposal(start, end, score)
            for (start, end), score, index, share in rows
        ]


class _NearestNames(Labels):
    """Leaves the head's proposals as they are."""

    streams, tell_actions_apart = ("embedding",), False

    def __init__(self, names: Sequence[str], embeddings: Embeddings, only_likely: bool) -> None:
        super().__init__(names)
        self._embeddings, self._only_likely = embeddings, only_likely

    def event_rule(self, network: NetworkConfig, wanted: Strictness) -> EventRule:
        return event_rule(network, wanted, has_own_labels=False)

    def proposals(
        self, found: Candidates, footage: Footage | None, quota: Quota, longest_seconds: float | None
    ) -> list[Proposal]:
        assert footage
        words, count = self._embeddings(), len(found.scores)
        looks = Looks(words, reference=words)
        indices, best_shares = np.zeros(count, int), np.zeros(count)
        for at in range(0, count, _SEGMENTS_AT_ONCE):
            part = slice(at, at + _SEGMENTS_AT_ONCE)
            rows = segment_embeddings(
                footage.streams["embedding"], footage.timeline, found.segments[part], footage.dropped
            )
            all_shares = shares(looks.cosines(rows))
            indices[part], best_shares[part] = all_shares.argmax(axis=1), all_shares.max(axis=1)
            if self._only_likely:
                is_likely = (looks.standings(rows).max(axis=1) >= _LIKELY_STANDING) & (
                    best_shares[part] >= _LIKELY_SHARE
                )
                indices[part][~is_likely] = -1
        return self._as_proposals(found, indices, best_shares)


class SteeringWords(Labels):
    """Decide what is proposed, and how it scores."""

    def __init__(self, names: Sequence[str], embeddings: Embeddings, reference: np.ndarray | None) -> None:
        super().__init__(names)
        self._embeddings, self._reference = embeddings, reference
        names_movement = any(movement_of(as_phrase(name)) for name in names)
        self.streams = ("embedding", *MOVEMENT_STREAMS) if names_movement else ("embedding",)

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self.names, self._embeddings(), self._reference)

    def event_rule(self, network: NetworkConfig, wanted: Strictness) -> EventRule:
        if wanted != Strictness(wanted.min_score):
            raise UsageError("Words were not measured on held-out videos, so have no recall. Give a minimum score.")
        return EventRule(EVENT_SCORE if wanted.min_score is None else wanted.min_score)

    def asked_of_head(self, network: NetworkConfig, quota: Quota) -> tuple[NetworkConfig, Quota]:
        return wide_search(network)

    def proposals(
        self, found: Candidates, footage: Footage | None, quota: Quota, longest_seconds: float | None
    ) -> list[Proposal]:
        assert footage
        steered = self._steering.steer(found, footage, quota, longest_seconds or LONGEST_SECONDS)
        return self._as_proposals(steered, steered.class_indices, steered.class_scores)


class Labeller:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._manifest = runner, runner.manifest
        self._recent: LRUCache[tuple[tuple[str, ...], bool], np.ndarray] = LRUCache(8)
        self._lock = threading.Lock()

    @cached_property
    def _tokenizer_json(self) -> bytes:
        return self._runner.asset("tokenizer")

    @cached_property
    def _default_embeddings(self) -> np.ndarray | None:
        return np.load(io.BytesIO(self._runner.asset("label_embeddings"))) if self._manifest.default_labels else None

    def _embed(self, phrases: tuple[str, ...], in_sentence: bool) -> Embeddings:
        if "text" not in self._manifest.stages:
            raise UsageError("This model has no text encoder, so it takes no --labels or --query. Leave them out.")
        with self._lock:
            known = self._recent.get((phrases, in_sentence))
        if known is not None:
            return lambda: known
        token_ids, size = tokenize(self._tokenizer_json, phrases, in_sentence), self._manifest.stages["text"].max_batch
        batches = ({"token_ids": token_ids[at : at + size]} for at in range(0, len(phrases), size))
        answers = [self._runner.submit("text", batch, ["text_embedding"]) for batch in batches]

        def embeddings() -> np.ndarray:
            whole = np.concatenate([answer.result()["text_embedding"] for answer in answers])
            with self._lock:
                self._recent[phrases, in_sentence] = whole
            return whole

        return embeddings

    def choose(self, labels: Sequence[str] | None, query: str | None = None) -> Labels:
        """Runs before the video does, so that a word that cannot be used fails at once."""
        manifest, network = self._manifest, self._manifest.config.network
        if query is not None and labels is not None:
            raise UsageError("Give --labels or --query, not both.")
        if query is None and labels is None:
            classes = network.classes if network else ()
            if classes or (defaults := self._default_embeddings) is None:
                return Labels(classes)
            return _NearestNames(manifest.default_labels, lambda: defaults, only_likely=manifest.judges_words)
        names = tuple(
            distinct_words(labels, "--labels") if labels is not None else distinct_words([query or ""], "--query")
        )
        # A model that does not judge words has embedded its default names in a sentence.
        embeddings = self._embed(tuple(map(as_phrase, names)), in_sentence=not manifest.judges_words)
        if manifest.judges_words or query is not None:
            return SteeringWords(names, embeddings, self._default_embeddings)
        return _NearestNames(names, embeddings, only_likely=False)
