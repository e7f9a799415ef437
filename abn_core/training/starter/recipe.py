"""The recipe of the shipped model: several small annotated sets and a folder of trimmed clips, weighed evenly."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from abn_core.config import ModelConfig
from abn_core.errors import AbnError
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.features import find_features
from abn_core.presets import Recipe, TrainingConfig
from abn_core.support.digests import digest
from abn_core.training.batches import SampleMaker
from abn_core.training.corpus import FeatureLoader, Video, open_video, pair_videos
from abn_core.training.fit import new_network
from abn_core.training.loop import Job, Trainer, training_device
from abn_core.training.starter.lessons import StarterWindows

CLIPS_FOLDER, ANNOTATIONS_FILE = "clips", "annotations.json"
_WINDOWS_PER_EPOCH = 1600
_COMPOSED_SHARES = {"spliced": 0.12, "still": 0.03, "burst": 0.17, "phases": 0.28}


def annotated_sets(data: Path) -> list[str]:
    """Folders that hold `videos/` and `annotations.json`."""
    return sorted(path.parent.name for path in data.glob(f"*/{ANNOTATIONS_FILE}") if (path.parent / "videos").is_dir())


def set_videos(data: Path, features: Path, name: str, subset: str) -> list[Video]:
    annotations = read_annotations(data / name / ANNOTATIONS_FILE)
    truths = {key: truth for key, truth in annotations.videos.items() if truth.subset == subset}
    return pair_videos(truths, find_features(features / name), None) if truths else []


def train_starter(data: Path, features: Path, output: Path, recipe: Recipe, left_out: Sequence[str] = ()) -> None:
    """Reads only training subsets, and keeps the last epoch."""
    training = TrainingConfig.parse(recipe.training, "The recipe")
    names = [name for name in annotated_sets(data) if name not in left_out]
    sets = [videos for name in names if (videos := set_videos(data, features, name, "training"))]
    if not sets:
        raise AbnError(f"{data} has no folder with videos/ and an {ANNOTATIONS_FILE} that names training videos.")
    sources = find_features(features / CLIPS_FOLDER)
    clips = [open_video(name, source, VideoTruth(name), None) for name, source in sources.items()]
    everything = [video for videos in (*sets, clips) for video in videos]
    torch.manual_seed(training.seed)
    known = [video for videos in sets for video in videos]
    network, extractor = new_network(recipe.changed(fusion={"known_scenes": len(known)}), everything, classes=())
    network.fusion.remember(map(FeatureLoader(network).prepared, known))
    windows = StarterWindows(network, clips, sets, training.stretch)
    shares: dict[SampleMaker, float] = {
        partial(windows.composed, kind): share for kind, share in _COMPOSED_SHARES.items()
    }
    shares |= {partial(windows.real, videos): (1 - sum(shares.values())) / len(sets) for videos in sets}
    samples = [make for make, share in shares.items() for _ in range(round(share * _WINDOWS_PER_EPOCH))]
    model = ModelConfig(extractor=extractor, network=network.config)
    identity = digest(model.model_dump_json(), training.model_dump_json(), *(video.name for video in everything))
    with training_device() as device:
        Trainer(Job(network, model, training, samples, None, identity, output), device).run()
