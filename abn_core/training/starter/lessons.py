"""The windows that the starter model learns from.

Every window gets another appearance, so no room can be recognised. A real one is labelled either nearly as it is, or
loosely. The network so learns to be exact on motion that it knows, and elsewhere to go by change and usual lengths.
"""

import itertools
from dataclasses import replace

import numpy as np

from abn_core.model.fusion import Streams
from abn_core.model.heads import Actions
from abn_core.model.network import Network
from abn_core.proposals.windows import Timeline, Window, plan_levels
from abn_core.training.batches import Sample, cut_sample, jittered
from abn_core.training.corpus import FeatureLoader, Video
from abn_core.training.starter.composing import Composer, any_of, at_key_frames, between_key_frames, log_uniform

_COMPOSED_SECONDS = {"spliced": (4, 400), "still": (2, 400), "burst": (2, 12), "phases": (3, 200)}
_FAITHFUL_SHARE, _CLIPS_SHARE = 0.75, 0.88
_REVERSED_SHARE, _TRIMMED_SHARE, _UNRELATED_SHARE, _LONG_ACTION_SHARE = 0.3, 0.4, 0.1, 0.5
_VISIBLE_SHARE, _CROP_SHARE, _UNLOOPED_SHARE = 0.35, 0.2, 0.6
_FAITHFUL_JITTER, _LOOSE_JITTER, _PACE_JITTER = 0.05, 0.08, 0.35


def _visible(segments: np.ndarray, window: Window) -> np.ndarray:
    clipped = np.clip(segments, window.start_seconds, window.end_seconds)
    return clipped[np.diff(clipped)[:, 0] > np.diff(segments)[:, 0] * _VISIBLE_SHARE]


def _cropped(whole_video: Window, random: np.random.Generator) -> Window:
    seconds, steps = whole_video.end_seconds - whole_video.start_seconds, whole_video.steps
    lead, tail = seconds * np.maximum(0, random.uniform(-_CROP_SHARE / 2, _CROP_SHARE, 2))
    return Window(lead, (seconds - lead - tail) / steps, steps)


def _blurred(segments: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Labels differ on where an action begins, and the map should spread its belief as they do."""
    return np.sort(segments + share * random.random() * np.diff(segments) * random.standard_normal(segments.shape))


class StarterWindows:
    def __init__(self, network: Network, clips: list[Video], sets: list[list[Video]], stretch: float) -> None:
        self._config, self._loader, self._stretch = network.config, FeatureLoader(network), stretch
        assert network.config.fusion and clips[0].extractor
        self._sketch_width = network.config.fusion.sketch_width
        self._group_snippets = clips[0].extractor.backbone.every_snippets
        self._clips, *self._sets = (list(map(self._as_source, videos)) for videos in (clips, *sets))
        self._scenes = list(itertools.chain(self._clips, *self._sets))
        self._composer, self._rate = Composer(network, self._clips, self._scenes), clips[0].timeline.snippets_per_second

    def _as_source(self, video: Video) -> Streams:
        return between_key_frames(self._loader.prepared(video), self._sketch_width, self._group_snippets)

    def _as_extracted(self, streams: Streams, snippets_per_second: float, random: np.random.Generator) -> Streams:
        return at_key_frames(
            streams, self._sketch_width, self._group_snippets * snippets_per_second / self._rate, random
        )

    def _cut(self, streams: Streams, timeline: Timeline, window: Window, segments: np.ndarray) -> Sample:
        return cut_sample(streams, timeline, window, Actions.unnamed(segments), self._config.head)

    def _loosely_cut(
        self, streams: Streams, timeline: Timeline, window: Window, segments: np.ndarray, random: np.random.Generator
    ) -> Sample:
        # Any window may be a whole video, and trimming often cuts into an action.
        segments = _blurred(_visible(segments, window), _LOOSE_JITTER, random)
        segments = np.clip(segments, window.start_seconds, window.end_seconds)
        sample, pace = self._cut(streams, timeline, window, segments), random.lognormal(0, _PACE_JITTER)
        return replace(sample, time_scale=(pace * sample.time_scale[0], pace * sample.time_scale[1]))

    def _varied(self, sample: Sample, random: np.random.Generator) -> Sample:
        return replace(sample, streams=self._composer.varied(sample.streams, random))

    def _trimmed(self, action: np.ndarray, duration_seconds: float, random: np.random.Generator) -> Window:
        """A short clip around one action, which often begins or ends with it."""
        lead, tail = (action[1] - action[0]) * np.maximum(-0.15, random.normal(0.5, 0.9, 2))
        start = float(np.clip(action[0] - lead, 0, duration_seconds - 1 / self._rate))
        end = float(np.clip(action[1] + tail, start + 1 / self._rate, duration_seconds))
        steps = self._config.boundary.window_steps
        return Window(start, (end - start) / steps, steps)

    def _any_window(self, duration_seconds: float, random: np.random.Generator) -> Window:
        levels = plan_levels(duration_seconds, self._config)
        windows = list(any_of(levels, random))
        return jittered(any_of(windows, random), duration_seconds, self._stretch, random)

    def real(self, videos: list[Video], random: np.random.Generator) -> Sample:
        is_faithful = random.random() < _FAITHFUL_SHARE
        video = any_of(videos, random)
        timeline, segments, streams = video.timeline, video.actions()[0], self._loader.prepared(video)
        window = self._any_window(timeline.duration_seconds, random)
        if is_faithful:
            if window.steps * window.step_seconds > timeline.duration_seconds - 1e-6:
                window = _cropped(window, random)
                segments = _visible(segments, window)
            segments = _blurred(segments, _FAITHFUL_JITTER, random)
            return self._varied(self._cut(streams, timeline, window, segments), random)
        if random.random() < _REVERSED_SHARE:
            streams, segments = self._composer.reversed(streams), timeline.snippets / self._rate - segments[:, ::-1]
        if random.random() < _TRIMMED_SHARE and len(segments):
            window = self._trimmed(segments[random.integers(len(segments))], timeline.duration_seconds, random)
        if random.random() < _UNRELATED_SHARE:  # cues can mislead, and then the usual lengths are the best guess
            streams = self._composer.played(any_of(self._scenes, random), timeline.snippets, random)
            streams = self._as_extracted(streams, self._rate, random)
        return self._varied(self._loosely_cut(streams, timeline, window, segments, random), random)

    def composed(self, kind: str, random: np.random.Generator) -> Sample:
        """`kind` names a method of `Composer`."""
        seconds = log_uniform(random, *_COMPOSED_SECONDS[kind])
        # A set's footage now and then gets labels by rule too, or all that resembles it would get only its labels.
        source = any_of(self._clips if random.random() < _CLIPS_SHARE else any_of(self._sets, random), random)
        if kind == "burst" or (kind == "phases" and random.random() < _UNLOOPED_SHARE):
            # A loop would tell the network that these labels are made up.
            seconds = len(source["environment"]) / self._rate * random.uniform(0.75, 1)
            seconds = min(seconds, _COMPOSED_SECONDS[kind][1])
        window = self._any_window(seconds, random)
        # Longer videos have longer actions: about 1.3 s in a 3 s clip and 5 s in a minute, as in THUMOS;
        # or a good part of the whole, as in ActivityNet.
        typical_seconds = 0.8 * seconds**0.45 * random.lognormal(0, 0.4)
        if kind == "spliced":
            typical_seconds *= log_uniform(random, 1, 3.5)
        elif kind == "phases" and random.random() < _LONG_ACTION_SHARE:
            typical_seconds = max(typical_seconds, seconds * random.uniform(0.2, 0.7))
        # Only the window and a margin are made, and a long window of fewer, longer snippets.
        rate, margin = min(self._rate, 1.5 / window.step_seconds), min(typical_seconds, window.start_seconds)
        made_seconds = min(seconds, window.end_seconds + typical_seconds) - window.start_seconds + margin
        snippets = max(3, round(made_seconds * rate))
        footage = getattr(self._composer, kind)(source, snippets, max(2.0, typical_seconds * rate), random)
        timeline, segments = (
            Timeline(snippets, snippets / made_seconds, made_seconds),
            footage.segments_snippets * made_seconds / snippets,
        )
        streams = self._as_extracted(footage.streams, rate, random)
        sample = self._loosely_cut(streams, timeline, replace(window, start_seconds=margin), segments, random)
        return self._varied(sample, random)
