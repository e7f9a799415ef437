"""Cross-validation: trains without some videos, to learn the best epoch and what scores mean on unseen ones."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from abn_core.formats.results import Predicted, read_predictions, results_json
from abn_core.model.network import Network, load_network, save_checkpoint
from abn_core.support.atomic import write_text
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.batches import Sampler
from abn_core.training.corpus import FeatureLoader, Video, action_seconds
from abn_core.training.loop import Job, Trainer
from abn_core.training.predict import held_out_predictions, mean_precision

FOLDS_FOLDER = "folds"
_MANY_SEGMENTS = 1000  # half as many still teach a model whose scores mean the same
_WATCHED_SEGMENTS = 200  # of a fold's held-out videos, that are scored after every epoch
_PREDICTIONS_FILE = "held-out.json"
TIE_POINTS = 2  # of mAP. On a few videos a smaller lead is chance, and a later epoch or a fresh head is safer.


@dataclass(frozen=True)
class Fold:
    folder: Path
    held: list[Video]

    @property
    def watched(self) -> list[Video]:
        """Enough of the held-out videos to choose an epoch by. Those with no segment keep their share."""
        segments = len(action_seconds(self.held))
        return self.held[:: max(1, segments // _WATCHED_SEGMENTS)]

    def epoch_folder(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}"


@dataclass(frozen=True)
class CrossValidation:
    folds: list[Fold]
    best_epoch: int
    score: float  # its mAP

    @property
    def videos(self) -> list[Video]:
        return [video for fold in self.folds for video in fold.held]

    @property
    def trained_share(self) -> float:
        """Of the videos, that each fold trained on."""
        return 1 - 1 / len(self.folds)

    def predictions(self, loader: FeatureLoader) -> dict[str, Predicted]:
        """At the best epoch, each from the fold that did not train on it."""
        found: dict[str, Predicted] = {}
        for fold in self.folds:
            found |= held_out_predictions(load_network(fold.epoch_folder(self.best_epoch)), loader, fold.held)
        return found


def held_out_parts(videos: Sequence[Video]) -> list[list[Video]]:
    """Every video is in one, whatever the seed. Each leaves some action to train on, so one annotated video gives none.

    How often a score is right differs much between videos, so a calibration needs them all.
    """
    ordered = sorted(videos, key=lambda video: (not video.actions()[1], digest(video.name)))
    annotated = sum(bool(video.actions()[1]) for video in videos)
    count = min(annotated, 2 if len(action_seconds(videos)) >= _MANY_SEGMENTS else 3)
    return [ordered[index::count] for index in range(count)] if count > 1 else []


def _train_fold(job: Job, fold: Fold, loader: FeatureLoader, device: torch.device) -> None:
    def validate(network: Network, epoch: int) -> dict[str, float]:
        predictions = held_out_predictions(network, loader, fold.watched)
        rows = {name: each.entries() for name, each in predictions.items()}
        save_checkpoint(network, job.config, fold.epoch_folder(epoch))
        write_text(fold.epoch_folder(epoch) / _PREDICTIONS_FILE, results_json(rows, {}))
        return {"mAP": mean_precision(fold.watched, predictions)}

    Trainer(replace(job, validate=validate, output=fold.folder), device).run()


def _epoch_score(folds: list[Fold], epoch: int) -> float:
    files = (read_predictions(fold.epoch_folder(epoch) / _PREDICTIONS_FILE) for fold in folds)
    predictions = {name: each for file in files for name, each in file.videos.items()}
    return mean_precision([video for fold in folds for video in fold.watched], predictions)


def cross_validate(
    job: Job,
    videos: Sequence[Video],
    sampler: Sampler,
    loader: FeatureLoader,
    device: torch.device,
    prefix: str = "",
) -> CrossValidation | None:
    """`job` is the whole run, whose network every fold starts from. Folds, named with `prefix`, resume as it does."""
    parts = enumerate(held_out_parts(videos), start=1)
    if not (folds := [Fold(job.output / FOLDS_FOLDER / f"{prefix}{number}", part) for number, part in parts]):
        return None
    for fold in folds:
        log.info("Fold %s of %d holds out %d of %d videos.", fold.folder.name, len(folds), len(fold.held), len(videos))
        names = {video.name for video in fold.held}
        samples = sampler([video for video in videos if video.name not in names])
        _train_fold(replace(job, network=copy.deepcopy(job.network), samples=samples), fold, loader, device)
    scores = {epoch: _epoch_score(folds, epoch) for epoch in range(1, job.training.epochs + 1)}
    # An early epoch's scores have not settled, so it must lead by more than one segment's worth.
    margin = max(TIE_POINTS, 100 / len(action_seconds(videos)))
    best = max(epoch for epoch, score in scores.items() if score >= max(scores.values()) - margin)
    log.info("Held-out videos choose epoch %d, with an mAP of %.1f.", best, scores[best])
    return CrossValidation(folds, best, scores[best])
