"""From annotated videos to their figures, with no files in between."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from abn_client.findings import Findings
from abn_client.video.inputs import Input
from abn_client.video.reader import open_video
from abn_core.evaluation.metrics import Protocol
from abn_core.evaluation.scoring import Evaluation, evaluate
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.source import Hints
from abn_core.formats.checkpoint import Split
from abn_core.formats.results import Predicted, Predictions
from abn_core.formats.video_names import VideoFacts, match_names


def as_predicted(result: Findings) -> Predicted:
    rows = np.array([(each.start_seconds, each.end_seconds, each.score) for each in result.proposals]).reshape(-1, 3)
    labels = [each.label or "" for each in result.proposals]
    return Predicted(rows[:, :2], rows[:, 2], labels, np.array(result.event_marks(), bool))


def _stated_facts(path: Path, frames_per_second: float | None) -> VideoFacts:
    with open_video(path, frames_per_second) as video:
        seconds = None if video.is_bare else video.stated_seconds
        return VideoFacts(seconds or max(each.end_seconds for each in video.frames()), video.frames_per_second)


def score_videos(
    items: Sequence[Input],
    infer: Callable[[list[Input]], Iterable[Findings]],
    split: Split | None,
    annotations_path: Path,
    hints: Hints,
    subset: str | None,
    protocol: Protocol,
) -> Evaluation:
    """Runs the model only on the videos that count."""
    by_key = {item.key: item for item in items}
    facts = cache(lambda key: _stated_facts(by_key[key].path, hints.frames_per_second))
    every_video = Hints(hints.columns, hints.frames_per_second, lambda: {key: facts(key) for key in by_key})
    annotations = read_annotations(annotations_path, every_video)
    keys = match_names(annotations.videos, by_key)
    trained = [name for name, key in keys.items() if split and split.trained_on(key, facts(key).seconds)]
    names = [name for name in (annotations.subset(subset) if subset else annotations.unseen(trained)) if name in keys]
    results = dict(zip(names, infer([by_key[keys[name]] for name in names]), strict=True))
    found = {name: as_predicted(each) for name, each in results.items()}
    lengths = {name: VideoFacts(each.duration_seconds) for name, each in results.items()}
    return evaluate(annotations, subset, None, Predictions(found, trained if split else None, True, lengths), protocol)
