"""Trains the detection head that `fit` may start from, on several annotated sets at once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from abn_core.config import ModelConfig
from abn_core.presets import Recipe, TrainingConfig
from abn_core.support.digests import digest
from abn_core.training.corpus import FeatureLoader, describe_split, features_digest
from abn_core.training.fit import new_network
from abn_core.training.joining import JoinedWindows
from abn_core.training.loop import Job, Trainer, training_device
from abn_core.training.starter.recipe import training_sets

_WINDOWS_PER_EPOCH = 1600


def train_head(data: Path, features: Path, output: Path, recipe: Recipe, left_out: Sequence[str] = ()) -> None:
    """Reads only training subsets, and keeps the last epoch."""
    training, videos = TrainingConfig.parse(recipe.training, "The recipe"), []
    for name, each in training_sets(data, features, left_out)[0].items():
        for video in each:  # the same label may mean something else in another set
            truth = replace(video.truth, labels=[f"{name}/{label}" for label in video.truth.labels])
            videos.append(replace(video, name=f"{name}/{video.name}", truth=truth))
    torch.manual_seed(training.seed)
    classes = tuple(sorted({label for video in videos for label in video.truth.labels}))
    network, extractor = new_network(recipe, videos, classes)
    samples = JoinedWindows(videos, FeatureLoader(network), network.config, training).samples(_WINDOWS_PER_EPOCH)
    model = ModelConfig(extractor=extractor, network=network.config)
    identity = digest(model.model_dump_json(), training.model_dump_json(), *(video.name for video in videos))
    split = describe_split(videos, ())
    with training_device() as device:
        Trainer(
            Job(network, model, training, samples, None, identity, features_digest(videos), split, output), device
        ).run()
