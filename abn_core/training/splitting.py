"""Decides which annotated videos are trained on, and which are held out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abn_core.errors import AbnError, UsageError, name_some
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import Annotations, VideoTruth
from abn_core.formats.annotations.source import hints_from
from abn_core.formats.features import FeatureOrder, find_features
from abn_core.formats.video_names import match_names
from abn_core.presets import TrainingConfig
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.corpus import Video, pair_videos, refuse_width_first, report_unusable_segments


@dataclass(frozen=True)
class FitOptions:
    preset: str = "auto"
    training_subset: str = "training"
    validation_subset: str | None = None
    under_class: str | None = None
    start_from: Path | None = None
    snippets_per_second: float | None = None
    training: dict[str, Any] = field(default_factory=dict)
    columns: str | None = None
    feature_order: FeatureOrder | None = None
    frames_per_second: float | None = None  # at which the annotations count frames


def _validation_truths(
    annotations: Annotations, training: dict[str, VideoTruth], name: str | None
) -> dict[str, VideoTruth]:
    if name is None:
        return {
            key: each for key, each in annotations.videos.items() if each.subset == "validation" and key not in training
        }
    truths = annotations.subset(name)
    if truths.keys() & training.keys():
        raise UsageError("The validation subset must differ from the training subset. Leave it out to hold videos out.")
    return truths


def _hold_out(videos: list[Video], share: float) -> tuple[list[Video], list[Video]]:
    """The same videos whatever the seed, so that runs can be compared."""
    with_actions = sorted((video for video in videos if video.actions()[1]), key=lambda video: digest(video.name))
    held = {
        video.name for video in with_actions[: min(len(with_actions) - 1, max(1, round(share * len(with_actions))))]
    }
    log.info("No validation videos are named, so %d of %d are held out.", len(held), len(videos))
    return [video for video in videos if video.name not in held], [video for video in videos if video.name in held]


def _read_videos(features: Path, annotations_path: Path, options: FitOptions) -> tuple[list[Video], list[Video]]:
    annotations = read_annotations(annotations_path, hints_from(features, options.columns, options.frames_per_second))
    sources = find_features(features, options.feature_order)
    if strangers := sorted(sources.keys() - set(match_names(annotations.videos, sources).values())):
        log.warning("%d feature files have no annotations and are left out: %s.", len(strangers), name_some(strangers))
    annotations = annotations.under_class(options.under_class)
    truths = annotations.subset(options.training_subset)
    videos = pair_videos(
        truths | _validation_truths(annotations, truths, options.validation_subset),
        sources,
        options.snippets_per_second,
    )
    refuse_width_first(videos)
    report_unusable_segments(videos)
    training = [video for video in videos if video.name in truths]
    if not any(video.actions()[1] for video in training):
        raise AbnError(f"No training video in {annotations_path} has both features and a segment. Annotate some.")
    return training, [video for video in videos if video.name not in truths]


def split_videos(
    features: Path, annotations: Path, options: FitOptions, training: TrainingConfig
) -> tuple[list[Video], list[Video]]:
    """The training videos, and those for validation. There may be none of those where folds can stand in."""
    videos, validation = _read_videos(features, annotations, options)
    if any(video.actions()[1] for video in validation):
        return videos, validation
    # A file that names no subsets leaves `predict` nothing to be scored on, unless some videos stay out for good.
    if training.goal == "events" and any(video.truth.subset for video in videos):
        return videos, []
    return _hold_out(videos, training.validation_share)
