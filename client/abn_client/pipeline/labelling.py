"""Names segments: with a checkpoint's own classes, or by comparing their CLIP embeddings with words."""

import io
import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from abn_client.findings import Proposal
from abn_client.runners.base import Runner
from abn_core.config import NetworkConfig
from abn_core.errors import UsageError
from abn_core.formats.words import distinct_words, tokenize
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.events import EventRule, Strictness, event_rule
from abn_core.proposals.pools import Weigher
from abn_core.proposals.windows import Timeline

_LABEL_SHARPNESS = 100.0  # CLIP's own logit scale
_QUERY_SHARPNESS = 50.0
_SEGMENTS_AT_ONCE = 1024


def segment_embeddings(
    embeddings: np.ndarray, timeline: Timeline, segments: np.ndarray, dropped: int = 0
) -> np.ndarray:
    """The direction of each segment's mean. Snippets are summed once, however many segments share them."""
    spans = timeline.spans(segments) - dropped
    edges, places = np.unique(spans, return_inverse=True)
    totals = np.zeros((len(edges), embeddings.shape[1]))
    for index, (first, last) in enumerate(itertools.pairwise(edges.tolist()), start=1):
        totals[index] = totals[index - 1] + embeddings[first:last].sum(axis=0, dtype=np.float32)
    sums = (totals[places[:, 1]] - totals[places[:, 0]]).astype(np.float32)
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9)


class Labeller:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._manifest = runner, runner.manifest
        self._embed = lru_cache(maxsize=8)(self._embed_phrases)

    @cached_property
    def _tokenizer_json(self) -> bytes:
        return self._runner.asset("tokenizer")

    @cached_property
    def _default_embeddings(self) -> np.ndarray:
        return np.load(io.BytesIO(self._runner.asset("label_embeddings")))

    def _embed_phrases(self, phrases: tuple[str, ...], as_labels: bool) -> np.ndarray:
        if "text" not in self._manifest.stages:
            raise UsageError("This model has no text encoder, so it takes no --labels or --query. Leave them out.")
        token_ids, size = tokenize(self._tokenizer_json, phrases, as_labels), self._manifest.stages["text"].max_batch
        batches = ({"token_ids": token_ids[at : at + size]} for at in range(0, len(phrases), size))
        return np.concatenate(
            [self._runner.run("text", batch, ["text_embedding"])["text_embedding"] for batch in batches]
        )

    def choose(self, labels: Sequence[str] | None, query: str | None = None) -> "Labels":
        """Runs before the video does, so that a label that cannot be used fails at once."""
        if query is not None:
            if labels is not None:
                raise UsageError("Give --labels or --query, not both.")
            names = tuple(distinct_words([query], "--query"))
            return Labels(names, self._embed(names, False), is_query=True)
        if labels is not None:
            names = tuple(distinct_words(labels, "--labels"))
            return Labels(names, self._embed(names, True))
        if self._manifest.default_labels:
            return Labels(self._manifest.default_labels, self._default_embeddings)
        network = self._manifest.config.network
        return Labels(network.classes if network else (), None)


class Labels:
    def __init__(self, names: Sequence[str], embeddings: np.ndarray | None, is_query: bool = False) -> None:
        self.names, self.embeddings, self.is_query = names, embeddings, is_query

    def event_rule(self, network: NetworkConfig, wanted: Strictness) -> EventRule:
        return event_rule(network, wanted, has_own_labels=self.embeddings is None)

    def weigher(self, embeddings: np.ndarray | None, timeline: Timeline) -> Weigher | None:
        """For a query: how well segments match it, next to the best moment. Every candidate is weighed."""
        if not self.is_query or self.embeddings is None or embeddings is None:
            return None
        query = self.embeddings[0]
        best_cosine = np.einsum("nw,w->n", embeddings, query).max()

        def weigh(segments: np.ndarray) -> np.ndarray:
            cosines = np.einsum("nw,w->n", segment_embeddings(embeddings, timeline, segments), query)
            return np.exp(_QUERY_SHARPNESS * np.minimum(cosines - best_cosine, 0), dtype=np.float64)

        return weigh

    def _nearest(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each segment's label, and that label's share among all on offer."""
        assert self.embeddings is not None
        # Not `@`: the BLAS threads would go on spinning on the cores that the network needs next.
        cosines = np.einsum("nw,lw->nl", means, self.embeddings)
        odds = np.exp(_LABEL_SHARPNESS * (cosines - cosines.max(axis=1, keepdims=True)))
        return cosines.argmax(axis=1), 1 / odds.sum(axis=1)

    def proposals(
        self, found: Candidates, embeddings: np.ndarray | None, timeline: Timeline, dropped: int = 0
    ) -> list[Proposal]:
        indices, shares = found.class_indices.copy(), found.class_scores.copy()
        if self.embeddings is not None and embeddings is not None:
            weigh = self.weigher(embeddings, timeline)
            for at in range(0, len(indices), _SEGMENTS_AT_ONCE):
                part = slice(at, at + _SEGMENTS_AT_ONCE)
                if weigh:
                    indices[part], shares[part] = 0, weigh(found.segments[part])
                else:
                    means = segment_embeddings(embeddings, timeline, found.segments[part], dropped)
                    indices[part], shares[part] = self._nearest(means)
        rows = zip(found.segments.tolist(), found.scores.tolist(), indices.tolist(), shares.tolist(), strict=True)
        if not self.names:
            return [Proposal(start, end, score) for (start, end), score, _, _ in rows]
        return [Proposal(start, end, score, self.names[index], share) for (start, end), score, index, share in rows]
