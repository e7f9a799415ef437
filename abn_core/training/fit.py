"""`abn-train fit`: from features and annotations to a checkpoint."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from abn_core.config import ExtractorConfig, ModelConfig
from abn_core.errors import AbnError, UsageError, name_some
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import Annotations, VideoTruth
from abn_core.formats.checkpoint import read_config, read_split
from abn_core.formats.features import FeatureOrder, check_extractor, find_features
from abn_core.formats.video_names import match_names
from abn_core.model.extractors.text import embed_vocabulary
from abn_core.model.network import Network, load_network
from abn_core.presets import Recipe, TrainingConfig, load_recipe
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.batches import video_samples
from abn_core.training.corpus import (
    FeatureLoader,
    Video,
    describe_split,
    feature_shape,
    features_digest,
    pair_videos,
    refuse_width_first,
    report_unusable_segments,
)
from abn_core.training.loop import Job, Trainer, epoch_steps, training_device
from abn_core.training.predict import validation_scores
from abn_core.training.sizing import check_time_axis, network_config

_AUTO_STEPS, _AUTO_EPOCHS = 3000, (5, 20)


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
    log.info("No validation videos are named, so %d of %d are held out to choose the epoch.", len(held), len(videos))
    return [video for video in videos if video.name not in held], [video for video in videos if video.name in held]


def _read_videos(features: Path, annotations_path: Path, options: FitOptions) -> tuple[list[Video], list[Video]]:
    annotations = read_annotations(annotations_path, options.columns)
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


def _served_extractor(network: Network, videos: list[Video]) -> ExtractorConfig | None:
    """The one that made the features, less a detector that the network has no use for."""
    extractor = videos[0].extractor
    return extractor.changed(detector=None) if extractor and "agents" not in network.config.stream_names else extractor


def new_network(
    recipe: Recipe, videos: list[Video], classes: tuple[str, ...]
) -> tuple[Network, ExtractorConfig | None]:
    extractor, vocabulary = videos[0].extractor, None
    if extractor and recipe.fusion and recipe.fusion.get("objects"):
        vocabulary = embed_vocabulary(extractor, recipe.vocabulary)
    network = Network(
        network_config(recipe, feature_shape(videos), videos, classes, 0 if vocabulary is None else len(vocabulary))
    )
    if vocabulary is not None:
        network.fusion.vocabulary.copy_(vocabulary)
    FeatureLoader(network).fit_standardisers(videos)
    return network, _served_extractor(network, videos)


def _fine_tuned_network(
    checkpoint: Path, videos: list[Video], classes: tuple[str, ...]
) -> tuple[Network, ExtractorConfig | None]:
    source, extractor = load_network(checkpoint), read_config(checkpoint).extractor
    for video in videos:
        check_extractor(video.extractor, extractor, video.source.path, f"the features of {checkpoint}")
    network = Network(source.config.changed(classes=classes))
    keeps_classes = classes == source.config.classes
    weights = {key: value for key, value in source.state_dict().items() if keeps_classes or "classifier" not in key}
    network.load_state_dict(weights, strict=False)
    return network, _served_extractor(network, videos)


def fit(features: Path, annotations: Path, output: Path, options: FitOptions) -> None:
    recipe = load_recipe(options.preset)
    training = TrainingConfig.parse(recipe.training | options.training, f"{options.preset}, [training]")
    videos, validation = _read_videos(features, annotations, options)
    if not any(video.actions()[1] for video in validation):
        videos, validation = _hold_out(videos, training.validation_share)
    feature_shape(videos + validation)  # refuses validation features from another extractor
    classes = tuple(sorted({label for video in videos for label in video.actions()[1]} - {""}))
    if classes and (unnamed := sum(video.actions()[1].count("") for video in videos)):
        log.warning("%d segments have no label, so they teach boundaries but no class.", unnamed)
    torch.manual_seed(training.seed)
    if options.start_from:
        network, extractor = _fine_tuned_network(options.start_from, videos, classes)
    else:
        network, extractor = new_network(recipe, videos, classes)
    check_time_axis(network.config, videos)
    loader, config = FeatureLoader(network), ModelConfig(extractor=extractor, network=network.config)
    samples = video_samples(videos, loader, network.config, training)
    if recipe.auto and "epochs" not in recipe.training | options.training:
        training = training.changed(
            epochs=int(np.clip(_AUTO_STEPS // epoch_steps(len(samples), training), *_AUTO_EPOCHS))
        )
    boundary = network.config.boundary
    log.info(
        "Training on %d videos (%d windows, T = %d, D = %d, %d classes), validating on %d.",
        *(len(videos), len(samples), boundary.window_steps, boundary.max_duration_steps, len(classes), len(validation)),
    )
    data = [
        repr((each.name, each.timeline, each.truth.segments.tolist(), each.truth.labels))
        for each in videos + validation
    ]
    identity = digest(config.model_dump_json(), training.model_dump_json(), str(options.start_from), *data)
    validate = partial(validation_scores, loader=loader, videos=validation) if validation else None
    split = describe_split(videos, validation, read_split(options.start_from) if options.start_from else None)
    job = Job(
        network, config, training, samples, validate, identity, features_digest(videos + validation), split, output
    )
    with training_device() as device:
        Trainer(job, device).run()
    log.info("The best epoch is in %s.", output)
