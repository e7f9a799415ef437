"""The ActivityNet results format, which `predict` and `infer` both write."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import AbnError
from abn_core.formats.annotations.activitynet import MALFORMED, entry_label, entry_segment
from abn_core.formats.video_names import VideoFacts
from abn_core.proposals.events import EventRule, mark_events
from abn_core.support.folders import fitted_path
from abn_core.support.settings import FORMAT_VERSION
from abn_core.support.text_files import read_json

RESULTS_SIGNATURE = "abn-serve results"
RESULTS_KIND = re.compile(rb'\{"version": "abn-serve results ')
TRAINING_VIDEOS_KEY = "training_videos"  # in `external_data`; absent if the model did not record them
_SECONDS_KEY, _RATES_KEY = "video_seconds", "frame_rates"


@dataclass(frozen=True)
class Predicted:
    segments: np.ndarray
    scores: np.ndarray
    labels: list[str]
    is_event: np.ndarray | None = None  # unset in a file that does not say

    def take(self, chosen: np.ndarray) -> "Predicted":
        """`chosen` are indices or a mask."""
        indices = np.arange(len(self.scores))[chosen]
        is_event = None if self.is_event is None else self.is_event[indices]
        return Predicted(self.segments[indices], self.scores[indices], [self.labels[i] for i in indices], is_event)

    def best_first(self) -> "Predicted":
        return self.take(np.argsort(-self.scores, kind="stable"))

    def marked(self, rule: EventRule) -> "Predicted":
        """Best first, with its events."""
        ranked = self.best_first()
        rows = zip(*ranked.segments.T.tolist(), ranked.scores.tolist(), ranked.labels, strict=True)
        return replace(ranked, is_event=np.array(mark_events(rows, rule), bool))

    def events(self) -> "Predicted":
        assert self.is_event is not None
        return self.take(self.is_event)

    def entries(self) -> list[dict[str, Any]]:
        marks = [None] * len(self.scores) if self.is_event is None else self.is_event.tolist()
        return list(map(result_entry, *self.segments.T, self.scores, self.labels, marks))


@dataclass(frozen=True)
class Predictions:
    videos: dict[str, Predicted]
    training_videos: list[str] | None = None  # names that the model trained on, if the file says
    is_ours: bool = False
    facts: dict[str, VideoFacts] = field(default_factory=dict)  # if the file says


def journal_folder(output: Path) -> Path:
    """Where `infer` keeps what it has written to `output`."""
    output = output.resolve()
    return fitted_path(output.parent, f".{output.name}", ".abn-journal")


def result_entry(
    start_seconds: float, end_seconds: float, score: float, label: str | None, is_event: bool | None = None
) -> dict[str, Any]:
    segment = [round(float(start_seconds), 3), round(float(end_seconds), 3)]
    entry = {"segment": segment, "score": float(f"{score:.6g}"), "label": label or None}
    return entry if is_event is None else entry | {"event": is_event}


def results_json(results: Mapping[str, list[dict[str, Any]]], external_data: Mapping[str, Any]) -> str:
    version = f"{RESULTS_SIGNATURE} {FORMAT_VERSION}"
    return json.dumps({"version": version, "external_data": external_data, "results": results}) + "\n"


def describe_run(
    models: Iterable[str], facts: Mapping[str, VideoFacts], training_videos: list[str] | None
) -> dict[str, Any]:
    """For `external_data`. `models` are the fingerprints of those that answered."""
    seconds = {name: round(each.seconds, 3) for name, each in facts.items()}
    rates = {name: each.frames_per_second for name, each in facts.items() if each.frames_per_second}
    described: dict[str, Any] = {"model": ", ".join(sorted(set(models))), _SECONDS_KEY: seconds, _RATES_KEY: rates}
    return described if training_videos is None else described | {TRAINING_VIDEOS_KEY: training_videos}


def read_predictions(path: Path) -> Predictions:
    document = read_json(path)
    results = document.get("results") if isinstance(document, dict) else None
    if not isinstance(results, dict):
        raise AbnError(f'{path} is not a predictions file. Expected {{"results": {{"video": [...]}}}}.')
    predictions = {}
    for name, entries in results.items():
        number = 0
        try:
            values, labels = [], []
            for number, entry in enumerate(entries, start=1):  # noqa: B007
                values.append((*entry_segment(entry), float(entry["score"])))
                labels.append(entry_label(entry))
        except MALFORMED:
            raise AbnError(
                f'{path}, video {name}, entry {number}: expected "segment": [start, end] and "score".'
            ) from None
        table = np.array(values).reshape(-1, 3)
        if len(wrong := np.flatnonzero(~np.isfinite(table).all(axis=1) | (table[:, 1] < table[:, 0]))):
            raise AbnError(f"{path}, video {name}, entry {wrong[0] + 1}: reversed or not finite. Correct or remove it.")
        marks = [entry.get("event") for entry in entries]
        is_event = np.array(marks, bool) if all(isinstance(mark, bool) for mark in marks) else None
        predictions[name] = Predicted(table[:, :2], table[:, 2], labels, is_event)
    extra = document["external_data"] if isinstance(document.get("external_data"), dict) else {}
    trained = extra.get(TRAINING_VIDEOS_KEY)
    names = list(map(str, trained)) if isinstance(trained, list) else None
    seconds, rates = _positive_numbers(extra.get(_SECONDS_KEY)), _positive_numbers(extra.get(_RATES_KEY))
    facts = {name: VideoFacts(each, rates.get(name)) for name, each in seconds.items()}
    return Predictions(predictions, names, str(document.get("version")).startswith(RESULTS_SIGNATURE), facts)


def _positive_numbers(table: Any) -> dict[str, float]:
    pairs = table.items() if isinstance(table, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, int | float) and value > 0}
