"""Suites on annotated sets: each profile's recall, and how far a model's persons agree with DETR's."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from abn_bench.footage import validation_videos
from abn_bench.report.measurements import Figure, Suite
from abn_bench.timing import Subject
from abn_client.jobs.scoring import as_predicted
from abn_client.model import Model
from abn_client.model_source import ModelSource
from abn_core.evaluation.metrics import PROTOCOLS, blind_pyramid, recall_of_best
from abn_core.presets import extractor_only
from abn_core.presets.profiles import PROFILES
from abn_core.training.starter.recipe import annotated_sets

_MATCH_IOU = 0.5
_MAX_VIDEOS_PER_SET = 30


def _key_boxes(model: Model, path: Path, snippets: slice) -> list[Tensor]:
    streams = model.pipeline.extract(path)[0]
    pairs = zip(streams["agent_boxes"][snippets], streams["agent_scores"][snippets], strict=True)
    return [torch.from_numpy(boxes[scores > 0]) for boxes, scores in pairs]


def _agreement(name: str, frames: list[tuple[Tensor, Tensor]]) -> list[Figure]:
    """`frames` holds DETR's boxes and ours, largest first."""
    overlaps = [F.pad(box_iou(theirs, ours), (0, 1, 0, 1)) for theirs, ours in frames]  # padded, as either may be empty
    shares: dict[str, list[Any]] = {
        "anyone there, the same answer": [bool(len(theirs)) == bool(len(ours)) for theirs, ours in frames],
        "DETR's largest person found": [each[0].max() >= _MATCH_IOU for each in overlaps if len(each) > 1],
        "DETR's persons found": [best >= _MATCH_IOU for each in overlaps for best in each[:-1].amax(dim=1)],
        "our persons that DETR has": [best >= _MATCH_IOU for each in overlaps for best in each[:, :-1].amax(dim=0)],
    }
    return [
        Figure(name=f"{name}: {title}, % of {len(hits)}", value=100 * float(np.mean(hits)))
        for title, hits in shares.items()
        if hits
    ]


def persons(subject: Subject) -> Suite:
    extractor, detr = subject.repository.manifest.config.extractor, extractor_only("detr").extractor
    if subject.data is None or extractor is None or extractor.detector is None:
        return Suite(method="", not_measured=["Persons: give --data, and a model with a detector."])
    assert detr and detr.detector
    teacher = extractor.changed(detector=detr.detector.changed(every_snippets=extractor.group_snippets).model_dump())
    keys, figures = slice(None, None, extractor.group_snippets), []
    with Model(subject.repository.root) as ours, Model(ModelSource(extractor=teacher)) as theirs:
        for name in annotated_sets(subject.data):
            paths = list(validation_videos(subject.data / name).values())
            frames = [
                pair
                for path, _ in paths[:: len(paths) // _MAX_VIDEOS_PER_SET + 1]
                for pair in zip(_key_boxes(theirs, path, keys), _key_boxes(ours, path, keys), strict=True)
            ]
            figures += _agreement(name, frames)
    return Suite(
        method=f"On up to {_MAX_VIDEOS_PER_SET} validation videos of each set, against DETR-R50 at 320 px on the same "
        f"frames. Boxes match at IoU {_MATCH_IOU}.",
        figures=figures,
    )


def _set_recall(folder: Path, model: Model | None) -> tuple[int, float]:
    """How many proposals of each video count, and their recall. Without a model, the blind pyramid's."""
    videos = {name: pair for name, pair in validation_videos(folder).items() if pair[1].labels}
    truths = {name: truth for name, (_, truth) in videos.items()}
    count = 100 if np.mean([len(each.labels) for each in truths.values()]) > 8 else 10
    if model is None:
        predictions = {
            name: blind_pyramid(each.duration_seconds or each.segments.max()) for name, each in truths.items()
        }
    else:
        results = model.infer_many([path for path, _ in videos.values()], top_k=count)
        predictions = dict(zip(videos, map(as_predicted, results), strict=True))
    return count, recall_of_best(truths, predictions, count, PROTOCOLS["activitynet"].recall_thresholds)


def recall(subject: Subject) -> Suite:
    if subject.data is None:
        return Suite(
            method="", not_measured=["Recall: give --data, a folder of sets with videos/ and annotations.json."]
        )
    figures = []
    for profile in ["blind pyramid", *(["default"] if subject.repository_path else ["fast", "default"])]:
        with Model(subject.repository_path, profile=profile) if profile in PROFILES else nullcontext() as model:
            found = {name: _set_recall(subject.data / name, model) for name in annotated_sets(subject.data)}
        figures += [Figure(name=f"{name} AR@{count}, {profile}", value=value) for name, (count, value) in found.items()]
        figures.append(Figure(name=f"Mean, {profile}", value=float(np.mean([value for _, value in found.values()]))))
    return Suite(
        method="Average recall at tIoU 0.5:0.05:0.95 on validation videos, from each video's best 10 proposals, or 100 "
        "where videos hold more than eight actions on average.",
        figures=figures,
    )
