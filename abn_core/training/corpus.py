"""Pairs annotated videos with their feature files, and loads the features when they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache

from abn_core.config import ExtractorConfig, FeatureShape
from abn_core.errors import AbnError, name_some
from abn_core.formats.annotations import report_out_of_range
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.checkpoint import Split
from abn_core.formats.features import FeatureSource, check_extractor, network_streams
from abn_core.formats.outside_features import ARRAY_SUFFIXES, why_width_first
from abn_core.formats.video_names import match_names
from abn_core.model.fusion import Streams
from abn_core.model.network import Network
from abn_core.motion_channels import MOTION_CHANNELS
from abn_core.proposals.windows import Timeline
from abn_core.support.console import log
from abn_core.support.digests import digest

_CACHE_BYTES = 2 << 30
_STATISTICS_VIDEOS, _STATISTICS_ROWS_PER_VIDEO = 400, 100
_STEADY_RATE = 0.05
_SAMPLED_TABLES = 16


@dataclass(frozen=True)
class Video:
    name: str  # as the annotations spell it
    key: str  # as `extract` and `infer` do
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


def open_annotated(
    name: str, key: str, source: FeatureSource, truth: VideoTruth, snippets_per_second: float | None
) -> Video:
    streams, header = source.read(), source.header
    if header and header.damage:
        log.warning("%s; its features cover only what could be read.", header.damage)
    timeline = source.timeline(len(streams["environment"]), truth.duration_seconds, snippets_per_second)
    widths = {stream: array.shape[-1] for stream, array in streams.items()}
    return Video(name, key, source, truth, timeline, widths, header.extractor if header else None)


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
    return [open_annotated(name, pairs[name], sources[pairs[name]], truths[name], rate) for name in sorted(pairs)]


def action_seconds(videos: Sequence[Video]) -> np.ndarray:
    return np.concatenate([np.diff(video.actions()[0]).ravel() for video in videos])


def describe_split(training: Sequence[Video], validation: Sequence[Video], earlier: Split | None = None) -> Split:
    """A fine-tuned model has also seen the videos of the `earlier` one."""
    trained, validated = (
        {each.key: each.timeline.duration_seconds for each in side} for side in (training, validation)
    )
    return Split(
        training=(earlier.training if earlier else {}) | trained,
        validation=validated,
        median_action_seconds=float(np.median(action_seconds(training))),
    )


def features_digest(videos: Sequence[Video]) -> str:
    """Of the values alone, so that moving or copying the files changes nothing."""
    return digest(*(digest(array.tobytes()) for video in videos for _, array in sorted(video.source.read().items())))


def refuse_width_first(videos: Sequence[Video]) -> None:
    tables = [
        video
        for video in videos
        if video.source.path.suffix.lower() in (*ARRAY_SUFFIXES, ".csv") and not video.source.order
    ]
    sampled = tables[:: len(tables) // _SAMPLED_TABLES + 1]
    if sampled and (evidence := why_width_first([video.source.read()["environment"] for video in sampled])):
        raise AbnError(
            f"{sampled[0].source.path} and the others look like [width, snippets]: {evidence}. "
            "Say which they are with --feature-order width-first or time-first."
        )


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


def _cached_bytes(streams: Streams) -> int:
    """A video larger than the whole cache still gets it to itself, or each of its windows would read it again."""
    return min(_CACHE_BYTES, sum(value.nbytes for value in streams.values()))


def _sampled(videos: Sequence[Video]) -> Sequence[Video]:
    """Enough of them for statistics."""
    return videos[:: -(-len(videos) // _STATISTICS_VIDEOS)]


class FeatureLoader:
    """Reads a video's streams on demand, and keeps the most recent ones up to a fixed size."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.standardised_streams = list(network.fusion.standardisers)
        self._cache: LRUCache[FeatureSource, Streams] = LRUCache(_CACHE_BYTES, _cached_bytes)

    @property
    def motion_scales(self) -> dict[str, torch.Tensor]:
        """For each prepared stream that holds motion: how far its channels move when the logarithm grows by one."""
        width, standardisers = self._network.config.inputs.motion, self._network.fusion.standardisers
        return {name: each.get_buffer("scale")[-width:].cpu() for name, each in standardisers.items() if width}

    def _read(self, video: Video) -> Streams:
        arrays = network_streams(video.source, self._network.config)
        return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}

    def fit_standardisers(self, videos: Sequence[Video]) -> None:
        standardisers = self._network.fusion.standardisers
        rows: dict[str, list[torch.Tensor]] = {name: [] for name in standardisers}
        for video in _sampled(videos) if rows else ():
            streams = self._read(video)
            for name in rows:
                real = streams[name][streams["agent_scores"] > 0] if name == "agents" else streams[name]
                rows[name].append(real[:: len(real) // _STATISTICS_ROWS_PER_VIDEO + 1].clone())
        for name, standardiser in standardisers.items():
            standardiser.fit(torch.cat(rows[name]))  # type: ignore[operator]

    @torch.no_grad()
    def adapt_head(self, videos: Sequence[Video]) -> None:
        """Shows a sample of fused features to a head that takes statistics from them."""
        if adapt := getattr(self._network.boundary, "adapt", None):
            rows = []
            for video in _sampled(videos):
                stride = video.timeline.snippets // _STATISTICS_ROWS_PER_VIDEO + 1
                thinned = {name: value[::stride] for name, value in self.prepared(video).items()}
                rows.append(self._network.fusion.fuse(thinned)["feature"])
            adapt(torch.cat(rows))

    @torch.no_grad()
    def prepared(self, video: Video) -> Streams:
        if video.source not in self._cache:
            raw = {name: value.to(self._network.device) for name, value in self._read(video).items()}
            self._cache[video.source] = {name: value.cpu() for name, value in self._network.fusion.prepare(raw).items()}
        return self._cache[video.source]
