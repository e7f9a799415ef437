"""Names segments: with a checkpoint's own classes, or by comparing their CLIP embeddings with words."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from abn_client.result import Proposal
from abn_client.runners.base import Runner
from abn_core.errors import UsageError
from abn_core.formats.words import distinct_words, label_prompt, tokenize
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.windows import Timeline

_LABEL_SHARPNESS = 100.0  # CLIP's own logit scale
_QUERY_SHARPNESS = 50.0
_SEGMENTS_AT_ONCE = 1024


def segment_embeddings(
    embeddings: np.ndarray, timeline: Timeline, segments: np.ndarray, dropped: int = 0
) -> np.ndarray:
    means = np.zeros((len(segments), embeddings.shape[1]), np.float32)
    for mean, segment in zip(means, segments, strict=True):
        span = timeline.span(*segment)
        embeddings[span.start - dropped : span.stop - dropped].mean(axis=0, dtype=np.float32, out=mean)
    return means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-9)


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

    def _embed_phrases(self, phrases: tuple[str, ...]) -> np.ndarray:
        if "text" not in self._manifest.stages:
            raise UsageError("This model has no text encoder, so it takes no --labels or --query. Leave them out.")
        token_ids, size = tokenize(self._tokenizer_json, phrases), self._manifest.stages["text"].max_batch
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
            return Labels(names, self._embed(names), is_query=True)
        if labels is not None:
            names = tuple(distinct_words(labels.split(",") if isinstance(labels, str) else labels, "--labels"))
            return Labels(names, self._embed(tuple(map(label_prompt, names))))
        if self._manifest.default_labels:
            return Labels(self._manifest.default_labels, self._default_embeddings)
        network = self._manifest.config.network
        return Labels(network.classes if network else (), None)


class Labels:
    def __init__(self, names: Sequence[str], embeddings: np.ndarray | None, is_query: bool = False) -> None:
        self.names, self.embeddings, self.is_query = names, embeddings, is_query

    def proposals(
        self, found: Candidates, embeddings: np.ndarray | None, timeline: Timeline, dropped: int = 0
    ) -> list[Proposal]:
        """Best first. A query scales each score by how well the segment matches, next to the best match."""
        indices, shares, scores = found.class_indices, found.class_scores, found.scores
        if self.embeddings is not None and embeddings is not None and len(scores):
            indices, shares = indices.copy(), shares.copy()
            for at in range(0, len(scores), _SEGMENTS_AT_ONCE):
                part = slice(at, at + _SEGMENTS_AT_ONCE)
                cosines = segment_embeddings(embeddings, timeline, found.segments[part], dropped) @ self.embeddings.T
                best = cosines.max(axis=1)
                indices[part] = cosines.argmax(axis=1)
                shares[part] = (
                    best if self.is_query else 1 / np.exp(_LABEL_SHARPNESS * (cosines - best[:, None])).sum(axis=1)
                )
            if self.is_query:
                shares = np.exp(_QUERY_SHARPNESS * (shares - shares.max()))
                scores = scores * shares
        proposals = [
            Proposal(start, end, score)
            for (start, end), score in zip(found.segments.tolist(), scores.tolist(), strict=True)
        ]
        if self.names:
            named = zip(proposals, indices.tolist(), shares.tolist(), strict=True)
            proposals = [replace(each, label=self.names[index], label_score=share) for each, index, share in named]
        return sorted(proposals, key=lambda each: -each.score)
