"""Proposals for videos whose features are stored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from abn_core.evaluation.metrics import PROTOCOLS, precision_scores, recall_curve, recall_scores
from abn_core.formats.annotations.records import Annotations
from abn_core.formats.checkpoint import Split, read_config, read_split
from abn_core.formats.features import FeatureOrder, FeatureSource, check_extractor, find_features
from abn_core.formats.results import Predicted, Predictions
from abn_core.formats.video_names import VideoFacts, match_names, without_video_suffix
from abn_core.model.network import Network, load_network
from abn_core.proposals.events import Strictness, event_rule, listed_rows, warn_if_unproven
from abn_core.proposals.suppression import Quota
from abn_core.support.console import log
from abn_core.training.corpus import FeatureLoader, Video, pair_videos
from abn_core.training.sizing import check_time_axis

_LISTED, _HELD_OUT_ROWS_PER_SEGMENT = 100, 5


@dataclass(frozen=True)
class PredictOptions:
    subset: str | None = None  # unset: the videos that the model did not train on
    top_k: int | None = None  # unset: the best hundred, and every event
    suppression: str | None = None
    snippets_per_second: float | None = None
    feature_order: FeatureOrder | None = None
    strictness: Strictness = field(default_factory=Strictness)


def predict(network: Network, loader: FeatureLoader, video: Video, quota: Quota) -> Predicted:
    found, classes = network.propose(loader.prepared(video), video.timeline, quota), network.config.classes or ("",)
    return Predicted(found.segments, found.scores, [classes[index] for index in found.class_indices])


def held_out_predictions(network: Network, loader: FeatureLoader, videos: Sequence[Video]) -> dict[str, Predicted]:
    counts = (max(_LISTED, _HELD_OUT_ROWS_PER_SEGMENT * len(video.truth.labels)) for video in videos)
    return {
        video.name: predict(network, loader, video, Quota(count)) for video, count in zip(videos, counts, strict=True)
    }


def mean_precision(videos: Sequence[Video], predictions: dict[str, Predicted]) -> float:
    """Over tIoU 0.3 to 0.7."""
    truths = {video.name: video.truth for video in videos}
    return precision_scores(truths, predictions, PROTOCOLS["thumos"])["average_mAP"]


def validation_scores(network: Network, loader: FeatureLoader, videos: Sequence[Video], goal: str) -> dict[str, float]:
    """The figure that picks the epoch comes last."""
    if goal == "events":
        return {"mAP": mean_precision(videos, held_out_predictions(network, loader, videos))}
    protocol = PROTOCOLS["activitynet"]
    predictions = {video.name: predict(network, loader, video, Quota(_LISTED)) for video in videos}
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


def _facts(video: Video) -> VideoFacts:
    header = video.source.header
    return VideoFacts(video.timeline.duration_seconds, header.frames_per_second if header else None)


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
    rule, loader, found = event_rule(network.config, options.strictness), FeatureLoader(network), {}
    warn_if_unproven(network.config.calibration, options.strictness)
    quota = Quota(options.top_k) if options.top_k else Quota(_LISTED, rule.lowest_threshold)
    for video in videos:
        marked = predict(network, loader, video, quota).marked(rule)
        assert marked.is_event is not None
        found[_result_name(video.name, video.key)] = marked.take(listed_rows(marked.is_event, quota.count))
    trained_names = list(itertools.starmap(_result_name, trained.items())) if split else None
    facts = {_result_name(video.name, video.key): _facts(video) for video in videos}
    return Predictions(found, trained_names, is_ours=True, facts=facts)
