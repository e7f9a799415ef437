"""Reads what a search needs from a file that `extract` wrote. No video is decoded, and no head runs."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from abn_core.config import ExtractorConfig
from abn_core.errors import FeatureError
from abn_core.formats.features import PROPOSALS_KEY, FeatureHeader, read_header, read_tensors
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.windows import Timeline
from abn_core.words.steering import Footage, word_streams


def _text_weights(extractor: ExtractorConfig) -> str | None:
    return extractor.text_model.weights if extractor.text_model else None


def read_for_words(
    path: Path, streams: Sequence[str], searcher: ExtractorConfig, longest_seconds: float | None
) -> tuple[Footage, Candidates, FeatureHeader]:
    """Also the stored proposals. Features from a model without a head have none, and words then make their own."""
    header = read_header(path)
    tensors = read_tensors(path, [*streams, PROPOSALS_KEY])
    if "embedding" not in tensors or _text_weights(header.extractor) != _text_weights(searcher):
        raise FeatureError(
            f"{path} has no embeddings from {_text_weights(searcher)}, with which this model reads words. "
            "Extract it again, or give the --repository that extracted it."
        )
    rows = tensors.pop(PROPOSALS_KEY, np.zeros((0, 3)))
    rows = rows[rows[:, 1] - rows[:, 0] <= (longest_seconds or math.inf)]
    found = Candidates(rows[:, :2], rows[:, 2], np.zeros(len(rows)), np.zeros(len(rows), int), np.ones(len(rows)))
    rate = header.extractor.sampling.snippets_per_second
    timeline = Timeline(len(tensors["embedding"]), rate, header.duration_seconds)
    footage = Footage(word_streams(tensors), timeline, header.extractor)
    if not all(np.isfinite(each).all() for each in (rows, footage.key_rows, footage.streams.get("motion", 0))):
        raise FeatureError(f"{path} has NaN or infinite values. Extract it again.")
    return footage, found, header
