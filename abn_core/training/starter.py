"""The recipe of the shipped model: several small annotated sets and a folder of trimmed clips, weighed evenly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from abn_core.annotations import read_annotations
from abn_core.annotations.records import VideoTruth
from abn_core.config import ModelConfig
from abn_core.errors import AbnError
from abn_core.features import find_features
from abn_core.presets import Recipe, TrainingConfig
from abn_core.storage import digest
from abn_core.training.composing import Composer
from abn_core.training.corpus import FeatureLoader, Video, open_video, pair_videos
from abn_core.training.fit import new_network
from abn_core.training.loop import Job, Trainer, training_device
from abn_core.training.objective import NO_CLASS
from abn_core.training.samples import Sample, SampleMaker, cut_sample, jittered
from abn_core.windows import Timeline, Window, plan_windows

CLIPS_FOLDER, ANNOTATIONS_FILE = "clips", "annotations.json"
_WINDOWS_PER_EPOCH = 1600
_SPLICED_SHARE, _STILL_SHARE = 0.2, 0.04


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
    sets = [
        videos
        for name in annotated_sets(data)
        if name not in left_out and (videos := set_videos(data, features, name, "training"))
    ]
    if not sets:
        raise AbnError(f"{data} has no folder with videos/ and an {ANNOTATIONS_FILE} that names training videos.")
    clips = [
        open_video(name, source, VideoTruth(name), None)
        for name, source in find_features(features / CLIPS_FOLDER).items()
    ]
    everything = [video for videos in (*sets, clips) for video in videos]
    torch.manual_seed(training.seed)
    network, extractor = new_network(recipe, everything, classes=())
    loader, config = FeatureLoader(network), network.config
    composer = Composer(
        network, [loader.prepared(each) for each in clips], [loader.prepared(each) for each in everything]
    )
    steps, durations, rate = (
        config.boundary.window_steps,
        config.boundary.max_duration_steps,
        clips[0].timeline.snippets_per_second,
    )

    def disguised(sample: Sample, random: np.random.Generator) -> Sample:
        return Sample(composer.disguised(sample.streams, random), sample.resampling, sample.step_seconds, sample.labels)

    def real(videos: list[Video]) -> SampleMaker:
        windows = [
            (video, window) for video in videos for window in plan_windows(video.timeline.duration_seconds, config)
        ]

        def make(random: np.random.Generator) -> Sample:
            video, window = windows[random.integers(len(windows))]
            window, segments = (
                jittered(window, video.timeline.duration_seconds, training.stretch, random),
                video.actions()[0],
            )
            classes = np.full(len(segments), NO_CLASS)
            return disguised(
                cut_sample(loader.prepared(video), video.timeline, window, segments, classes, durations), random
            )

        return make

    def composed(random: np.random.Generator) -> Sample:
        longest = config.time_axis.max_window_seconds or 300
        seconds = float(np.exp(random.uniform(np.log(3), np.log(longest))))
        snippets = min(round(seconds * rate), 3 * steps)  # a long window is made of fewer, longer snippets
        is_still = random.random() < _STILL_SHARE / (_STILL_SHARE + _SPLICED_SHARE)
        footage = (composer.nothing_happens if is_still else composer.spliced)(snippets, random)
        segments = footage.segments_snippets * seconds / snippets
        segments = segments[segments[:, 1] > segments[:, 0]]
        timeline, window = Timeline(snippets, snippets / seconds, seconds), Window(0, seconds / steps, steps)
        return disguised(
            cut_sample(footage.streams, timeline, window, segments, np.full(len(segments), NO_CLASS), durations), random
        )

    made = round(_WINDOWS_PER_EPOCH * (_SPLICED_SHARE + _STILL_SHARE))
    samples = [composed] * made + [real(videos) for videos in sets] * ((_WINDOWS_PER_EPOCH - made) // len(sets))
    model = ModelConfig(extractor=extractor, network=config)
    identity = digest(model.model_dump_json(), training.model_dump_json(), *(video.name for video in everything))
    with training_device() as device:
        Trainer(Job(network, model, training, samples, None, identity, output), device).run()
