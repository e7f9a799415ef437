"""Labels proposals with video-level class scores."""

from pathlib import Path

import numpy as np

from abn_core.errors import AbnError, name_some
from abn_core.formats.results import Predicted
from abn_core.formats.video_names import match_names
from abn_core.formats.words import tidy
from abn_core.support.text_files import read_json


def _ranked_classes(entry: object) -> list[tuple[str, float]]:
    pairs = entry.items() if isinstance(entry, dict) else [(each["label"], each["score"]) for each in entry]  # type: ignore[attr-defined]
    return sorted(((tidy(label), float(score)) for label, score in pairs), key=lambda pair: -pair[1])


def join_class_scores(predictions: dict[str, Predicted], path: Path, top_classes: int) -> dict[str, Predicted]:
    """The papers' detection: each proposal once for each of its video's best classes, with the scores multiplied."""
    document = read_json(path)
    try:
        results = document.get("results", document)
        if "class" in document:  # CUHK's form: one row of scores a video
            results = {name: dict(zip(document["class"], row, strict=True)) for name, row in results.items()}
        classes = {name: _ranked_classes(entry)[:top_classes] for name, entry in results.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise AbnError(f'{path}: expected {{"results": {{"video": [{{"label": ..., "score": ...}}]}}}}.') from None
    pairs = match_names(predictions, classes)
    if missing := [name for name in predictions if not classes.get(pairs.get(name, ""))]:
        raise AbnError(f"{path} has no class scores for {name_some(missing)}. Add them.")
    joined = {}
    for name, predicted in predictions.items():
        best = classes[pairs[name]]
        scores = np.concatenate([predicted.scores * score for _, score in best])
        labels = [label for label, _ in best for _ in predicted.scores]
        # An event is listed once, so only under its video's best class.
        is_event = (
            predicted.is_event
            if predicted.is_event is None
            else np.pad(predicted.is_event, (0, len(scores) - len(predicted.scores)))
        )
        joined[name] = Predicted(np.tile(predicted.segments, (len(best), 1)), scores, labels, is_event).best_first()
    return joined
