"""Proposals for videos whose features are stored."""

from collections.abc import Sequence
from pathlib import Path

import torch

from abn_core.evaluation.metrics import PROTOCOLS, recall_curve, recall_scores
from abn_core.formats.annotations.records import Predicted, VideoTruth
from abn_core.formats.checkpoint import read_config
from abn_core.formats.features import check_extractor, find_features
from abn_core.model.network import Network, load_network
from abn_core.training.corpus import FeatureLoader, Video, pair_videos


def predict(network: Network, loader: FeatureLoader, videos: Sequence[Video], top_k: int) -> dict[str, Predicted]:
    predictions, classes = {}, network.config.classes or ("",)
    for video in videos:
        found = network.propose(loader.prepared(video), video.timeline, top_k)
        predictions[video.name] = Predicted(found.segments, found.scores, [classes[i] for i in found.class_indices])
    return predictions


def validation_scores(network: Network, loader: FeatureLoader, videos: Sequence[Video]) -> dict[str, float]:
    protocol = PROTOCOLS["activitynet"]
    predictions = predict(network, loader, videos, protocol.reported_counts[-1])
    return recall_scores(recall_curve({video.name: video.truth for video in videos}, predictions, protocol), protocol)


def predict_from_checkpoint(
    checkpoint: Path,
    features: Path,
    truths: dict[str, VideoTruth],
    top_k: int,
    suppression: str | None = None,
    snippets_per_second: float | None = None,
) -> dict[str, Predicted]:
    network, extractor = load_network(checkpoint), read_config(checkpoint).extractor
    if suppression:
        network.config = network.config.changed(decoding={"suppression": suppression})
    videos = pair_videos(truths, find_features(features), snippets_per_second)
    for video in videos:
        check_extractor(video.extractor, extractor, video.source.path, f"the features of {checkpoint}")
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    return predict(network, FeatureLoader(network), videos, top_k)
