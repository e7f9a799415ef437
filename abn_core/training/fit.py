"""`abn-train fit`: from features and annotations to a checkpoint."""

import copy
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from abn_core.config import ExtractorConfig, ModelConfig, NetworkConfig
from abn_core.formats.checkpoint import is_checkpoint, read_config, read_split
from abn_core.formats.features import check_extractor
from abn_core.model.extractors.text import embed_vocabulary
from abn_core.model.network import Network, load_network
from abn_core.presets import Recipe, TrainingConfig, load_recipe
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.batches import SampleMaker, Sampler, video_samples
from abn_core.training.calibrating import store_calibration
from abn_core.training.corpus import (
    FeatureLoader,
    Video,
    action_seconds,
    describe_split,
    feature_shape,
    features_digest,
)
from abn_core.training.folds import FOLDS_FOLDER, TIE_POINTS, CrossValidation, cross_validate
from abn_core.training.joining import JoinedWindows
from abn_core.training.loop import Job, Trainer, epoch_steps, training_device
from abn_core.training.predict import held_out_predictions, validation_scores
from abn_core.training.pretrained import with_pretrained_weights
from abn_core.training.sizing import check_time_axis, network_config
from abn_core.training.splitting import FitOptions, split_videos

_AUTO_STEPS, _AUTO_EPOCHS = 3000, (5, 20)
_STEPS_PER_ROOT_SEGMENT, _JOINED_EPOCHS = 38, 10
_FEW_SEGMENTS = 100
_CALIBRATING_SEGMENTS = 20  # with fewer in the validation videos, folds of the training videos add theirs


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
    loader = FeatureLoader(network)
    loader.fit_standardisers(videos)
    loader.adapt_head(videos)
    return network, _served_extractor(network, videos)


def _fine_tuned_network(
    checkpoint: Path, videos: list[Video], classes: tuple[str, ...]
) -> tuple[Network, ExtractorConfig | None]:
    source, extractor = load_network(checkpoint), read_config(checkpoint).extractor
    for video in videos:
        check_extractor(video.extractor, extractor, video.source.path, f"the features of {checkpoint}")
    network = Network(source.config.changed(classes=classes, calibration=None))
    keeps_classes = classes == source.config.classes
    weights = {key: value for key, value in source.state_dict().items() if keeps_classes or "classifier" not in key}
    network.load_state_dict(weights, strict=False)
    return network, _served_extractor(network, videos)


def _sampler(
    loader: FeatureLoader, network: NetworkConfig, training: TrainingConfig, videos: Sequence[Video]
) -> tuple[Sampler, list[SampleMaker], int]:
    """What makes an epoch's windows from some of `videos`, those of them all, and how many epochs `auto` gives it."""
    if network.time_axis.kind != "levels":
        sampler = partial(video_samples, loader=loader, network=network, training=training)
        samples = sampler(videos)
        steps = epoch_steps(len(samples), training)
        return sampler, samples, int(np.clip(_AUTO_STEPS // steps, *_AUTO_EPOCHS))
    # Joined windows never repeat, so it is the annotations that run out, and with few it soon learns them by heart.
    total_steps = _STEPS_PER_ROOT_SEGMENT * math.sqrt(len(action_seconds(videos)))
    count = training.batch_windows * math.ceil(total_steps / _JOINED_EPOCHS)
    epochs = max(_AUTO_EPOCHS[0], round(total_steps / epoch_steps(count, training)))

    def joined(some: Sequence[Video]) -> list[SampleMaker]:
        """A fold sees each of its videos as often as the whole run does, and so is as sure of itself."""
        return JoinedWindows(some, loader, network, training).samples(math.ceil(count * len(some) / len(videos)))

    return joined, joined(videos), epochs


def _store_calibration(job: Job, loader: FeatureLoader, validation: list[Video], folds: CrossValidation | None) -> None:
    if not validation and not folds:
        log.warning("One annotated video leaves none to hold out, so scores are not calibrated. Annotate another.")
        return
    held, predictions = validation, held_out_predictions(load_network(job.output), loader, validation)
    if folds:
        held, predictions = held + folds.videos, predictions | folds.predictions(loader)
    store_calibration(job.output, held, predictions, folds.trained_share if folds else 1)
    shutil.rmtree(job.output / FOLDS_FOLDER, ignore_errors=True)


def _is_calibrated(checkpoint: Path) -> bool:
    network = read_config(checkpoint).network if is_checkpoint(checkpoint) else None
    return bool(network and network.calibration)


@dataclass(frozen=True)
class _Start:
    """Untrained weights, with the features as those weights prepare them."""

    job: Job
    loader: FeatureLoader
    sampler: Sampler


def _pretrained_start(job: Job, videos: list[Video]) -> _Start | None:
    if not job.training.try_pretrained or len(action_seconds(videos)) >= _FEW_SEGMENTS:
        return None
    if (network := with_pretrained_weights(job.network, job.config.extractor)) is None:
        return None
    sampler, samples, _ = _sampler(loader := FeatureLoader(network), network.config, job.training, videos)
    return _Start(replace(job, network=network, samples=samples), loader, sampler)


def _better_start(
    own: _Start, other: _Start | None, videos: list[Video], device: torch.device
) -> tuple[_Start, CrossValidation | None]:
    folds = cross_validate(own.job, videos, own.sampler, own.loader, device)
    if folds and other:
        log.info("With so few labels, the folds also try the pretrained head.")
        other_folds = cross_validate(other.job, videos, other.sampler, other.loader, device, "pretrained-")
        if other_folds and other_folds.score > folds.score + TIE_POINTS:
            log.info("The pretrained head does better, so training starts from it. Its data is for research use.")
            return other, other_folds
    return own, folds


def _train_for_events(start: _Start, videos: list[Video], validation: list[Video], device: torch.device) -> None:
    Trainer(replace(start.job, network=copy.deepcopy(start.job.network)), device).claim_output()  # before the folds
    if _is_calibrated(start.job.output):
        return
    unvalidated = replace(start, job=replace(start.job, validate=None))
    folds, pretrained = None, _pretrained_start(unvalidated.job, videos)
    is_validated = bool(validation) and len(action_seconds(validation)) >= _CALIBRATING_SEGMENTS
    if not is_validated or pretrained:
        # Few validation videos would choose an epoch by chance, so the folds decide how long it trains, and from what.
        start, folds = _better_start(unvalidated, pretrained, videos, device)
    trainer = Trainer(start.job, device)
    trainer.claim_output()
    trainer.train(folds.best_epoch if folds else start.job.training.epochs)
    if trainer.rank == 0:
        _store_calibration(start.job, start.loader, validation, folds)


def fit(features: Path, annotations: Path, output: Path, options: FitOptions) -> None:
    recipe = load_recipe(options.preset)
    training = TrainingConfig.parse(recipe.training | options.training, f"{options.preset}, [training]")
    videos, validation = split_videos(features, annotations, options, training)
    feature_shape(videos + validation)  # refuses validation features from another extractor
    classes = tuple(sorted({label for video in videos for label in video.actions()[1]} - {""}))
    if classes and (unnamed := sum(video.actions()[1].count("") for video in videos)):
        log.warning("%d segments have no label, so they teach boundaries but no class.", unnamed)
    torch.manual_seed(training.seed)
    if options.start_from:
        network, extractor = _fine_tuned_network(options.start_from, videos, classes)
        training = training.changed(try_pretrained=False)
    else:
        network, extractor = new_network(recipe, videos, classes)
    check_time_axis(network.config, videos)
    loader, config = FeatureLoader(network), ModelConfig(extractor=extractor, network=network.config)
    sampler, samples, auto_epochs = _sampler(loader, network.config, training, videos)
    if recipe.auto and "epochs" not in recipe.training | options.training:
        training = training.changed(epochs=auto_epochs)
    log.info(
        "Training on %d videos (%d windows of %d steps, %d classes), validating on %d.",
        *(len(videos), len(samples), network.config.boundary.window_steps, len(classes), len(validation)),
    )
    everything = videos + validation
    data = [repr((each.name, each.timeline, each.truth.segments.tolist(), each.truth.labels)) for each in everything]
    identity = digest(config.model_dump_json(), training.model_dump_json(), str(options.start_from), *data)
    split = describe_split(videos, validation, read_split(options.start_from) if options.start_from else None)

    def validate(averaged: Network, _: int) -> dict[str, float]:
        return validation_scores(averaged, loader, validation, training.goal)

    validator = validate if validation else None
    job = Job(network, config, training, samples, validator, identity, features_digest(everything), split, output)
    with training_device() as device:
        if training.goal == "events":
            _train_for_events(_Start(job, loader, sampler), videos, validation, device)
        else:
            Trainer(job, device).run()
    log.info("The best epoch is in %s.", output)
