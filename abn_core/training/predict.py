"""Proposals for videos whose features are stored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from abn_core.evaluation.metrics import PROTOCOLS, recall_curve, recall_scores
from abn_core.formats.annotations.records import Annotations
from abn_core.formats.checkpoint import Split, read_config, read_split
from abn_core.formats.features import FeatureOrder, FeatureSource, check_extractor, find_features
from abn_core.formats.results import Predicted, Predictions
from abn_core.formats.video_names import match_names, without_video_suffix
from abn_core.model.network import Network, load_network
from abn_core.proposals.suppression import Quota, listing_quota
from abn_core.support.console import log
from abn_core.training.corpus import FeatureLoader, Video, pair_videos
from abn_core.training.sizing import check_time_axis


@dataclass(frozen=True)
class PredictOptions:
    subset: str | None = None  # unset: the videos that the model did not train on
    top_k: int | None = None  # unset: the best hundred, and every confident one
    suppression: str | None = None
    snippets_per_second: float | None = None
    feature_order: FeatureOrder | None = None


def predict(network: Network, loader: FeatureLoader, video: Video, quota: Quota) -> Predicted:
    found, classes = network.propose(loader.prepared(video), video.timeline, quota), network.config.classes or ("",)
    return Predicted(found.segments, found.scores, [classes[index] for index in found.class_indices])


def validation_scores(network: Network, loader: FeatureLoader, videos: Sequence[Video]) -> dict[str, float]:
    protocol = PROTOCOLS["activitynet"]
    predictions = {video.name: predict(network, loader, video, Quota(protocol.reported_counts[-1])) for video in videos}
    return recall_scores(recall_curve({video.name: video.truth for video in videos}, predictions, protocol), protocol)


def _trained_names(
    split: Split, annotations: Annotations, sources: dict[str, FeatureSource], rate: float | None
) -> dict[str, str]:
    """Annotated names to feature keys, for the videos that the model trained on."""
    trained = {}
    for name, key in match_names(annotations.videos, sources).items():
        if key in split.training:
            source, stated_seconds = sources[key], annotations.videos[name].duration_seconds
            timeline = source.timeline(len(source.read()["environment"]), stated_seconds, rate)
            if split.trained_on(key, timeline.duration_seconds):
                trained[name] = key
    return trained


def _result_name(annotated_name: str, key: str) -> str:
    """A file's name or path is keyed as `infer` keys it. A data set's own id stays, as its evaluator needs that."""
    return key if without_video_suffix(annotated_name) != annotated_name else annotated_name


def predict_from_checkpoint(
    checkpoint: Path, features: Path, annotations: Annotations, options: PredictOptions
) -> Predictions:
    network, extractor, split = load_network(checkpoint), read_config(checkpoint).extractor, read_split(checkpoint)
    if options.suppression:
        network.config = network.config.changed(decoding={"suppression": options.suppression})
    sources = find_features(features, options.feature_order)
    trained = _trained_names(split, annotations, sources, options.snippets_per_second) if split else {}
    if split is None and not annotations.names_subsets:
        log.warning("%s does not record its training videos, so these may be among them.", checkpoint)
    truths = annotations.subset(options.subset) if options.subset else annotations.unseen(trained)
    videos = pair_videos(truths, sources, options.snippets_per_second)
    for video in videos:
        check_extractor(video.extractor, extractor, video.source.path, f"the features of {checkpoint}")
    check_time_axis(network.config, videos)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    loader, quota = FeatureLoader(network), listing_quota(options.top_k, network.config.decoding.confident_score)
    found = {_result_name(video.name, video.key): predict(network, loader, video, quota) for video in videos}
    return Predictions(found, list(itertools.starmap(_result_name, trained.items())) if split else None, is_ours=True)
