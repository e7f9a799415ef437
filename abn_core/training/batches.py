"""Training windows, and batches of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from abn_core.config import NetworkConfig
from abn_core.errors import AbnError
from abn_core.model.fusion import Streams
from abn_core.model.heads import NO_CLASS, Actions, Head
from abn_core.presets import TrainingConfig
from abn_core.proposals.windows import Timeline, Window, plan_windows
from abn_core.stages import Arrays
from abn_core.support.console import log
from abn_core.training.corpus import FeatureLoader, Video

_MAX_SNIPPETS_PER_STEP = 2  # more would be fused only to be averaged away
_WHOLE_VIDEO_SHARE, _SHORT_ACTION_SHARE = 0.98, 0.3


@dataclass(frozen=True)
class Sample:
    streams: Streams  # the snippets under the window
    resampling: Tensor  # [steps, snippets]
    time_scale: tuple[float, float]
    labels: Arrays


SampleMaker = Callable[[np.random.Generator], Sample]
Sampler = Callable[[Sequence[Video]], list[SampleMaker]]


def snippets_under(
    streams: Streams, timeline: Timeline, window: Window, snippets_per_step: float
) -> tuple[Streams, Tensor]:
    """Thinned to no fewer than `snippets_per_step`, with the [steps, snippets] weights that resample them."""
    rows, weights = timeline.resampling(window)
    stride = max(1, int(weights.shape[1] // (snippets_per_step * window.steps)))
    weights = weights[:, stride // 2 :: stride]
    weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    return {name: value[rows][stride // 2 :: stride] for name, value in streams.items()}, torch.from_numpy(weights)


def cut_sample(streams: Streams, timeline: Timeline, window: Window, actions: Actions, head: Head) -> Sample:
    labels = head.targets(actions.in_steps_of(window))
    return Sample(*snippets_under(streams, timeline, window, _MAX_SNIPPETS_PER_STEP), window.time_scale, labels)


def named_actions(video: Video, classes: Sequence[str]) -> Actions:
    segments, labels = video.actions()
    indices = {name: index for index, name in enumerate(classes)}
    return Actions(segments, np.array([indices.get(label, NO_CLASS) for label in labels], int), video.truth.ambiguous)


def jittered(window: Window, duration_seconds: float, stretch: float, random: np.random.Generator) -> Window:
    """A nearby window of a similar length that stays inside the video."""
    length = window.steps * window.step_seconds
    if stretch == 1 or length > duration_seconds + 1e-6:
        return window
    middle = window.start_seconds + length * random.uniform(0.25, 0.75)
    length = min(duration_seconds, length * stretch ** random.uniform(-1, 1))
    start = float(np.clip(middle - length / 2, 0, duration_seconds - length))
    return Window(start, length / window.steps, window.steps, video_seconds=window.video_seconds)


def with_channels_dropped(sample: Sample, names: Iterable[str], share: float) -> Sample:
    """The same channels throughout the window, which leaves its self-similarity nearly as it was."""
    streams = dict(sample.streams)
    for name in names if share else ():
        streams[name] = streams[name] * (torch.rand(streams[name].shape[-1]) >= share) / (1 - share) ** 0.5
    return replace(sample, streams=streams)


def _rebalanced(videos: Sequence[Video]) -> list[Video]:
    """The ABN paper's augmentation: no videos that are all action, and those with short actions twice."""
    shares = [
        np.diff(video.actions()[0]).mean() / video.timeline.duration_seconds if video.actions()[1] else 0.5
        for video in videos
    ]
    kept = [video for video, share in zip(videos, shares, strict=True) if share < _WHOLE_VIDEO_SHARE]
    doubled = [video for video, share in zip(videos, shares, strict=True) if share < _SHORT_ACTION_SHARE]
    log.info(
        "Rebalancing leaves out %d videos that are all action, and repeats %d.", len(videos) - len(kept), len(doubled)
    )
    if not kept:
        raise AbnError("Every training video is one action from end to end. Set training.rebalance_videos = false.")
    return kept + doubled


def video_samples(
    videos: Sequence[Video], loader: FeatureLoader, network: NetworkConfig, training: TrainingConfig
) -> list[SampleMaker]:
    """One maker for each window that inference would use."""
    actions = {video.name: named_actions(video, network.classes) for video in videos}

    def make(video: Video, window: Window, random: np.random.Generator) -> Sample:
        window = jittered(window, video.timeline.duration_seconds, training.stretch, random)
        sample = cut_sample(loader.prepared(video), video.timeline, window, actions[video.name], network.head)
        return with_channels_dropped(sample, loader.standardised_streams, training.channel_dropout)

    return [
        partial(make, video, window)
        for video in (_rebalanced(videos) if training.rebalance_videos else videos)
        for window in plan_windows(video.timeline.duration_seconds, network)
    ]


@dataclass(frozen=True)
class Batch:
    streams: Streams  # every sample's snippets, end to end
    resamplings: list[Tensor]
    time_scale: Tensor
    labels: dict[str, Tensor]


def collate(samples: Sequence[Sample], device: torch.device) -> Batch:
    return Batch(
        {name: torch.cat([each.streams[name] for each in samples]).to(device) for name in samples[0].streams},
        [each.resampling.to(device) for each in samples],
        torch.tensor([each.time_scale for each in samples], dtype=torch.float32, device=device),
        {
            name: torch.from_numpy(np.stack([each.labels[name] for each in samples])).to(device)
            for name in samples[0].labels
        },
    )
