"""Cross-validation: trains without some videos, to learn the best epoch and what scores mean on unseen ones."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from abn_core.formats.results import Predicted, read_predictions, results_json
from abn_core.model.network import Network
from abn_core.support.atomic import write_text
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.batches import Sampler
from abn_core.training.corpus import FeatureLoader, Video, action_seconds
from abn_core.training.loop import Job, Trainer
from abn_core.training.predict import held_out_predictions, mean_precision

FOLDS_FOLDER = "folds"
_ENOUGH_SEGMENTS = 100  # no more folds are trained once so many have been held out
_FEWEST_PARTS = 3
TIE_POINTS = 2  # of mAP. On a few videos a smaller lead is chance, and a later epoch or a fresh head is safer.


@dataclass(frozen=True)
class CrossValidation:
    best_epoch: int
    score: float  # its mAP
    videos: list[Video]
    predictions: dict[str, Predicted]  # at that epoch, each from the fold that did not train on it


def held_out_parts(videos: Sequence[Video], share: float) -> list[list[Video]]:
    """The same whatever the seed. Every part leaves some action to train on, so one annotated video gives none."""
    ordered = sorted(videos, key=lambda video: (not video.actions()[1], digest(video.name)))
    annotated, segments = sum(bool(video.actions()[1]) for video in videos), len(action_seconds(videos))
    count = min(annotated, max(_FEWEST_PARTS, min(round(1 / share), segments // _ENOUGH_SEGMENTS)))
    parts: list[list[Video]] = []
    for index in range(count if count > 1 else 0):
        parts.append(ordered[index::count])
        if sum(len(action_seconds(part)) for part in parts) >= _ENOUGH_SEGMENTS:
            break
    return parts


def _epoch_file(fold: Path, epoch: int) -> Path:
    return fold / f"held-out-{epoch}.json"


def _train_fold(job: Job, held: list[Video], loader: FeatureLoader, device: torch.device) -> None:
    def validate(network: Network, epoch: int) -> dict[str, float]:
        predictions = held_out_predictions(network, loader, held)
        rows = {name: each.entries() for name, each in predictions.items()}
        write_text(_epoch_file(job.output, epoch), results_json(rows, {}))
        return {"mAP": mean_precision(held, predictions)}

    Trainer(replace(job, validate=validate), device).run()


def cross_validate(
    job: Job,
    videos: Sequence[Video],
    sampler: Sampler,
    loader: FeatureLoader,
    device: torch.device,
    prefix: str = "",
) -> CrossValidation | None:
    """`job` is the whole run, whose network every fold starts from. Folds, named with `prefix`, resume as it does."""
    parts = held_out_parts(videos, job.training.validation_share)
    folders = [job.output / FOLDS_FOLDER / f"{prefix}{number}" for number in range(1, len(parts) + 1)]
    for part, folder in zip(parts, folders, strict=True):
        log.info("Fold %s of %d holds out %d of %d videos.", folder.name, len(parts), len(part), len(videos))
        names = {video.name for video in part}
        samples = sampler([video for video in videos if video.name not in names])
        _train_fold(
            replace(job, network=copy.deepcopy(job.network), samples=samples, output=folder), part, loader, device
        )
    if not (held := [video for part in parts for video in part]):
        return None

    def predictions(epoch: int) -> dict[str, Predicted]:
        files = (read_predictions(_epoch_file(folder, epoch)) for folder in folders)
        return {name: each for file in files for name, each in file.videos.items()}

    scores = {epoch: mean_precision(held, predictions(epoch)) for epoch in range(1, job.training.epochs + 1)}
    best = max(epoch for epoch, score in scores.items() if score >= max(scores.values()) - TIE_POINTS)
    log.info("Held-out videos choose epoch %d, with an mAP of %.1f.", best, scores[best])
    return CrossValidation(best, scores[best], held, predictions(best))
