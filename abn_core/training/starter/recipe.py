"""The recipe of the shipped model: several small annotated sets and a folder of trimmed clips, weighed evenly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from abn_core.config import ModelConfig
from abn_core.errors import AbnError, UsageError, name_some
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.features import find_features
from abn_core.formats.results import Predicted
from abn_core.model.network import load_network
from abn_core.presets import Recipe, TrainingConfig
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.training.batches import SampleMaker
from abn_core.training.calibrating import store_calibration
from abn_core.training.corpus import FeatureLoader, Video, describe_split, features_digest, open_annotated, pair_videos
from abn_core.training.fit import new_network
from abn_core.training.folds import FOLDS_FOLDER
from abn_core.training.loop import Job, Trainer, training_device
from abn_core.training.predict import held_out_predictions
from abn_core.training.starter.lessons import StarterWindows

CLIPS_FOLDER, ANNOTATIONS_FILE = "clips", "annotations.json"
_WINDOWS_PER_EPOCH = 1600
_COMPOSED_SHARES = {"spliced": 0.12, "still": 0.03, "burst": 0.17, "phases": 0.28}


def annotated_sets(data: Path, left_out: Sequence[str] = ()) -> list[str]:
    """Folders that hold `videos/` and `annotations.json`."""
    names = sorted(path.parent.name for path in data.glob(f"*/{ANNOTATIONS_FILE}") if (path.parent / "videos").is_dir())
    if unknown := [name for name in left_out if name not in names]:
        raise UsageError(f"{data} has no set {unknown[0]!r} to leave out. It has {name_some(names)}.")
    return [name for name in names if name not in left_out]


def training_truths(data: Path, name: str) -> dict[str, VideoTruth]:
    videos = read_annotations(data / name / ANNOTATIONS_FILE).videos
    return {key: truth for key, truth in videos.items() if truth.subset == "training"}


def training_sets(data: Path, features: Path, left_out: Sequence[str]) -> tuple[dict[str, list[Video]], list[Video]]:
    """The training videos of each annotated set, and the trimmed clips."""
    truths = {name: training_truths(data, name) for name in annotated_sets(data, left_out)}
    sets = {name: pair_videos(each, find_features(features / name), None) for name, each in truths.items() if each}
    if not sets:
        raise AbnError(f"{data} has no folder with videos/ and an {ANNOTATIONS_FILE} that names training videos.")
    sources = find_features(features / CLIPS_FOLDER)
    return sets, [open_annotated(name, name, source, VideoTruth(name), None) for name, source in sources.items()]


def _train(sets: list[list[Video]], clips: list[Video], output: Path, recipe: Recipe) -> None:
    """Keeps the last epoch."""
    training = TrainingConfig.parse(recipe.training, "The recipe")
    everything = [video for videos in (*sets, clips) for video in videos]
    torch.manual_seed(training.seed)
    network, extractor = new_network(recipe, everything, classes=())
    windows = StarterWindows(network, clips, sets, training.stretch)
    shares: dict[SampleMaker, float] = {
        partial(windows.composed, kind): share for kind, share in _COMPOSED_SHARES.items()
    }
    # What one set leaves unlabelled may be an action elsewhere, so a video without any teaches nothing as it is.
    annotated = [[video for video in videos if video.truth.labels] for videos in sets]
    shares |= {partial(windows.real, videos): (1 - sum(shares.values())) / len(sets) for videos in annotated}
    samples = [make for make, share in shares.items() for _ in range(round(share * _WINDOWS_PER_EPOCH))]
    model = ModelConfig(extractor=extractor, network=network.config)
    identity = digest(model.model_dump_json(), training.model_dump_json(), *(video.name for video in everything))
    split = describe_split(everything, ())
    job = Job(network, model, training, samples, None, identity, features_digest(everything), split, output)
    with training_device() as device:
        Trainer(job, device).run()


def _as_any_action(video: Video, set_name: str) -> Video:
    """Under a name that no other set has."""
    truth = replace(video.truth, labels=[""] * len(video.truth.labels))
    return replace(video, name=f"{set_name}/{video.name}", truth=truth)


def train_starter(data: Path, features: Path, output: Path, recipe: Recipe, left_out: Sequence[str] = ()) -> None:
    """Reads only training subsets. Its scores are calibrated by one more model for each set, which leaves that out."""
    sets, clips = training_sets(data, features, left_out)
    _train(list(sets.values()), clips, output, recipe)
    held, predictions = list[Video](), dict[str, Predicted]()
    for name, videos in sets.items() if len(sets) > 1 else ():
        log.info("For calibration, a model now learns without %s.", name)
        folder = output / FOLDS_FOLDER / name
        _train([each for other, each in sets.items() if other != name], clips, folder, recipe)
        network = load_network(folder)
        unnamed = [_as_any_action(video, name) for video in videos]
        predictions |= held_out_predictions(network, FeatureLoader(network), unnamed)
        held += unnamed
    if held:
        store_calibration(output, held, predictions)
