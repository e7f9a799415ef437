"""Pairs annotated videos with their feature files, and loads the features when they are needed."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from abn_core.config import ExtractorConfig, FeatureShape
from abn_core.errors import AbnError, name_some
from abn_core.formats.annotations import report_out_of_range
from abn_core.formats.annotations.records import VideoTruth, match_names
from abn_core.formats.features import FeatureSource, check_extractor, network_streams
from abn_core.model.extractors.motion import MOTION_CHANNELS
from abn_core.model.fusion import Streams
from abn_core.model.network import Network
from abn_core.proposals.windows import Timeline
from abn_core.support.console import log

_CACHE_BYTES = 2 << 30
_STATISTICS_VIDEOS, _STATISTICS_ROWS_PER_VIDEO = 400, 100
_STEADY_RATE = 0.05


@dataclass(frozen=True)
class Video:
    name: str
    source: FeatureSource
    truth: VideoTruth
    timeline: Timeline
    widths: dict[str, int]
    extractor: ExtractorConfig | None

    def actions(self) -> tuple[np.ndarray, list[str]]:
        """The segments clipped to the video, less those that have no length inside it."""
        segments = np.clip(self.truth.segments, 0, self.timeline.duration_seconds)
        keep = segments[:, 1] > segments[:, 0]
        return segments[keep], [label for label, kept in zip(self.truth.labels, keep, strict=True) if kept]


def open_video(name: str, source: FeatureSource, truth: VideoTruth, snippets_per_second: float | None) -> Video:
    streams, header = source.read(), source.header
    if header and header.damage:
        log.warning("%s; its features cover only what could be read.", header.damage)
    timeline = source.timeline(len(streams["environment"]), truth.duration_seconds, snippets_per_second)
    widths = {key: array.shape[-1] for key, array in streams.items()}
    return Video(name, source, truth, timeline, widths, header.extractor if header else None)


def pair_videos(truths: dict[str, VideoTruth], sources: dict[str, FeatureSource], rate: float | None) -> list[Video]:
    pairs = match_names(truths, sources)
    if not pairs:
        raise AbnError(
            f"No annotated video has features: annotations name {name_some(list(truths), 2)}, features "
            f"{name_some(list(sources), 2)}. Check the two paths."
        )
    if missing := [f"{name} ({truth.where})" for name, truth in truths.items() if name not in pairs]:
        log.warning(
            "%d of %d videos have no features and are left out: %s.", len(missing), len(truths), name_some(missing, 3)
        )
    return [open_video(name, sources[pairs[name]], truths[name], rate) for name in sorted(pairs)]


def report_unusable_segments(videos: Sequence[Video]) -> None:
    total = sum(len(video.truth.labels) for video in videos)
    outside = [row for video in videos for row in video.truth.rows_out_of_range(video.timeline.duration_seconds)]
    report_out_of_range(outside, total, "are clipped to it")
    if empty := total - sum(len(video.actions()[1]) for video in videos):
        log.warning("%d of %d segments have no length inside their video and are left out.", empty, total)


def feature_shape(videos: Sequence[Video]) -> FeatureShape:
    first = videos[0]
    for video in videos:
        check_extractor(video.extractor, first.extractor, video.source.path, str(first.source.path))
    widest = {key: max(video.widths.get(key, 0) for video in videos) for key in ("agents", "objects", "embedding")}
    rates = np.array([video.timeline.snippets_per_second for video in videos])
    rate = float(np.median(rates))
    return FeatureShape(
        environment=first.widths["environment"],
        agents=widest["agents"],
        objects=widest["objects"] or widest["embedding"],
        motion=MOTION_CHANNELS if first.extractor and first.extractor.backbone.motion else 0,
        snippets_per_second=rate if np.quantile(np.abs(rates / rate - 1), 0.95) < _STEADY_RATE else None,
    )


class FeatureLoader:
    """Reads a video's streams on demand, and keeps the most recent ones up to a fixed size."""

    def __init__(self, network: Network) -> None:
        self._network, self._cached_bytes = network, 0
        self.standardised_streams = list(network.fusion.standardisers)
        self._cache: OrderedDict[FeatureSource, Streams] = OrderedDict()

    def _read(self, video: Video) -> Streams:
        arrays = network_streams(video.source, self._network.config)
        return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}

    def fit_standardisers(self, videos: Sequence[Video]) -> None:
        standardisers = self._network.fusion.standardisers
        rows: dict[str, list[torch.Tensor]] = {name: [] for name in standardisers}
        for video in videos[:: -(-len(videos) // _STATISTICS_VIDEOS)] if rows else ():
            streams = self._read(video)
            for name in rows:
                real = streams[name][streams["agent_scores"] > 0] if name == "agents" else streams[name]
                rows[name].append(real[:: len(real) // _STATISTICS_ROWS_PER_VIDEO + 1].clone())
        for name, standardiser in standardisers.items():
            standardiser.fit(torch.cat(rows[name]))  # type: ignore[operator]

    @torch.no_grad()
    def prepared(self, video: Video) -> Streams:
        if video.source not in self._cache:
            raw = {name: value.to(self._network.device) for name, value in self._read(video).items()}
            self._cache[video.source] = streams = {k: v.cpu() for k, v in self._network.fusion.prepare(raw).items()}
            self._cached_bytes += sum(value.nbytes for value in streams.values())
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= sum(value.nbytes for value in self._cache.popitem(last=False)[1].values())
        self._cache.move_to_end(video.source)
        return self._cache[video.source]
