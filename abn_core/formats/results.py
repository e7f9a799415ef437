"""The ActivityNet results format, which `predict` and `infer` both write."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import AbnError
from abn_core.formats.annotations.activitynet import MALFORMED, entry_label, entry_segment
from abn_core.support.folders import fitted_path
from abn_core.support.settings import FORMAT_VERSION
from abn_core.support.text_files import read_json

RESULTS_SIGNATURE = "abn-serve results"
RESULTS_KIND = re.compile(rb'\{"version": "abn-serve results ')
TRAINING_VIDEOS_KEY = "training_videos"  # in `external_data`; absent if the model did not record them


@dataclass(frozen=True)
class Predicted:
    segments: np.ndarray
    scores: np.ndarray
    labels: list[str]


@dataclass(frozen=True)
class Predictions:
    videos: dict[str, Predicted]
    training_videos: list[str] | None = None  # names that the model trained on, if the file says
    is_ours: bool = False


def journal_folder(output: Path) -> Path:
    """Where `infer` keeps what it has written to `output`."""
    output = output.resolve()
    return fitted_path(output.parent, f".{output.name}", ".abn-journal")


def result_entry(start_seconds: float, end_seconds: float, score: float, label: str | None) -> dict[str, Any]:
    segment = [round(float(start_seconds), 3), round(float(end_seconds), 3)]
    return {"segment": segment, "score": float(f"{score:.6g}"), "label": label or None}


def results_json(
    results: Mapping[str, list[dict[str, Any]]],
    training_videos: list[str] | None,
    incomplete: dict[str, str] | None = None,
) -> str:
    extra: dict[str, Any] = {"incomplete": incomplete} if incomplete else {}
    if training_videos is not None:
        extra[TRAINING_VIDEOS_KEY] = training_videos
    return (
        json.dumps({"version": f"{RESULTS_SIGNATURE} {FORMAT_VERSION}", "external_data": extra, "results": results})
        + "\n"
    )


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
        predictions[name] = Predicted(table[:, :2], table[:, 2], labels)
    extra = document.get("external_data")
    trained = extra.get(TRAINING_VIDEOS_KEY) if isinstance(extra, dict) else None
    names = list(map(str, trained)) if isinstance(trained, list) else None
    return Predictions(predictions, names, is_ours=str(document.get("version")).startswith(RESULTS_SIGNATURE))
