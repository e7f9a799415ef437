"""A video's way to proposals or features, written once for every runner."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from abn_client.findings import Agents, Findings
from abn_client.pipeline.labelling import Labeller, Labels
from abn_client.pipeline.snippet_stream import stream_snippets
from abn_client.runners.base import Runner
from abn_client.video.reader import VideoReader, open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import ExtractorConfig, NetworkConfig
from abn_core.errors import AbnError, UsageError
from abn_core.formats.features import FeatureHeader, FeatureSource, network_streams, stored_precision
from abn_core.limits import MAX_TOP_K
from abn_core.proposals.events import EventRule, Strictness, listed_rows
from abn_core.proposals.search import propose
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import MIN_ACTION_STEPS, Timeline
from abn_core.stages import Arrays

Progress = Callable[[float, float | None], None]  # seconds done, and the duration that the file states

_QUERY_BAR = 0.5  # of the best score, as those of a query are relative
_STORED_STREAMS = ("environment", "agents", "agent_scores", "agent_boxes", "embedding")


@dataclass(frozen=True)
class Request:
    top_k: int | None = None  # unset: every event, and the best others until there are `at_least`
    labels: Sequence[str] | None = None
    query: str | None = None
    max_window_seconds: float | None = None
    strictness: Strictness = field(default_factory=Strictness)
    at_least: int = 100
    frames_per_second: float | None = None  # of a bare stream

    def __post_init__(self) -> None:
        if self.top_k is not None and not 1 <= self.top_k <= MAX_TOP_K:
            raise UsageError(f"top-k must be from 1 to {MAX_TOP_K}, not {self.top_k}.")
        for name in ("max_window_seconds", "frames_per_second"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{name} must be above 0, not {value}.")
        if self.query is not None and self.strictness != Strictness(self.strictness.min_score):
            raise UsageError(
                "A query's scores only rank, so they have no recall or false alarms. Give a minimum score."
            )

    def quota(self, rule: EventRule) -> Quota:
        if self.top_k:
            return Quota(self.top_k)
        if self.strictness.min_score is None and self.query is not None:
            return Quota(self.at_least, share_of_best=_QUERY_BAR)
        return Quota(self.at_least, rule.lowest_threshold)


class Pipeline:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.manifest, self.labeller = runner, runner.manifest, Labeller(runner)
        self._snippet_outputs = {tensor.name for stage in self.manifest.route("snippets") for tensor in stage.outputs}

    @property
    def extractor(self) -> ExtractorConfig:
        if self.manifest.config.extractor is None:
            raise UsageError("This model was trained on outside features and reads no video. Give it feature files.")
        return self.manifest.config.extractor

    def network(self, max_window_seconds: float | None = None) -> NetworkConfig:
        network = self.manifest.config.network
        if network is None:
            raise UsageError("This repository only extracts features. Export a checkpoint to get proposals.")
        if max_window_seconds is None:
            return network
        return network.changed(
            time_axis=dict.fromkeys(("max_window_seconds", "max_segment_seconds"), max_window_seconds)
        )

    def _check_length(self, path: Path, seconds: float, network: NetworkConfig) -> None:
        """On a rescaled axis, the steps grow with the video until no action fills one."""
        axis, split, steps = network.time_axis, self.manifest.split, network.boundary.window_steps
        if axis.kind == "rescaled" and split and not axis.max_segment_seconds:
            longest_seconds = steps * split.median_action_seconds / MIN_ACTION_STEPS
            if seconds > longest_seconds:
                raise AbnError(
                    f"{path} lasts {seconds:.0f} s. This model rescales a video to {steps} steps, each longer than "
                    f"its usual action. Give --max-window {longest_seconds / 10:.0f}, or train with --preset auto."
                )

    def boundary(self, inputs: Arrays) -> Arrays:
        stage = self.manifest.stages["boundary"]
        inputs = {tensor.name: inputs[tensor.name] for tensor in stage.inputs}
        with self.runner.timings.measure("post-processing", is_excluded=True):
            return self.runner.run("proposals", inputs, [tensor.name for tensor in stage.outputs])

    def _snippets(
        self, video: VideoReader, wanted: Sequence[str], progress: Progress | None
    ) -> tuple[Arrays, Timeline]:
        sampler, rate = SnippetSampler(self.extractor), self.extractor.sampling.snippets_per_second
        parts: dict[str, list[np.ndarray]] = {name: [] for name in wanted if name in self._snippet_outputs}
        count = 0
        for chunk in stream_snippets(self.runner, sampler.groups(video.frames(sampler.is_wanted)), list(parts)):
            for name, array in stored_precision(chunk).items():
                parts[name].append(array)
            count += len(array)
            if progress:
                progress(count / rate, video.stated_seconds)
        streams = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
        if not all(np.isfinite(array).all() for array in streams.values()):
            raise AbnError(
                f"The model gave NaN or infinite features for {video.name}. Export it with --precision fp32."
            )
        return streams, Timeline(count, rate, video.duration_seconds)

    def _result(self, path: Path, streams: Arrays, timeline: Timeline, request: Request, labels: Labels) -> Findings:
        network, embeddings = self.network(request.max_window_seconds), streams.get("embedding")
        self._check_length(path, timeline.duration_seconds, network)
        rule = labels.event_rule(network, request.strictness)
        with self.runner.timings.measure("post-processing"):
            quota, weigh = request.quota(rule), labels.weigher(embeddings, timeline)
            found, curves = propose(self.boundary, streams["feature"], timeline, network, quota, weigh)
            proposals = labels.proposals(found, embeddings, timeline)
        if labels.is_query and proposals and request.strictness.min_score is None:
            rule = EventRule(_QUERY_BAR * proposals[0].score)
        agents = None
        if "attention" in streams:
            agents = Agents(
                timeline.snippets_per_second,
                streams["agent_boxes"],
                streams["attention"],
                self.extractor.group_snippets,
            )
        result = Findings(
            path,
            timeline.duration_seconds,
            proposals,
            rule.threshold,
            self.manifest.fingerprint,
            curves=curves,
            agents=agents,
            class_thresholds=rule.class_thresholds,
            classes_may_overlap=rule.classes_may_overlap,
        )
        is_listed = listed_rows(result.event_marks(), quota.count)
        return replace(result, proposals=list(itertools.compress(proposals, is_listed)))

    def infer(self, path: Path, request: Request, progress: Progress | None = None) -> Findings:
        network, labels = self.network(request.max_window_seconds), self.labeller.choose(request.labels, request.query)
        labels.event_rule(network, request.strictness)  # what cannot be had fails before the video is read
        wanted = ["feature", "agent_boxes", "attention"]
        if labels.embeddings is not None:
            wanted.append("embedding")
        with open_video(path, request.frames_per_second) as video:
            self._check_length(path, video.stated_seconds or 0, network)
            streams, timeline = self._snippets(video, wanted, progress)
        result = self._result(path, streams, timeline, request, labels)
        return replace(result, damage=video.damage, frames_per_second=video.frames_per_second)

    def infer_features(
        self, source: FeatureSource, request: Request, duration_seconds: float | None, snippets_per_second: float | None
    ) -> Findings:
        """For a model that was trained on outside features."""
        network, labels = self.network(), self.labeller.choose(request.labels, request.query)
        streams = {name: np.asarray(array, np.float32) for name, array in network_streams(source, network).items()}
        count = len(next(iter(streams.values())))
        rate = snippets_per_second or (None if duration_seconds else network.inputs.snippets_per_second)
        timeline = source.timeline(count, duration_seconds, rate)
        if fusion := self.manifest.stages.get("fusion"):
            size = fusion.max_batch
            batches = ({name: array[at : at + size] for name, array in streams.items()} for at in range(0, count, size))
            features = np.concatenate([self.runner.run("snippets", batch, ["feature"])["feature"] for batch in batches])
        else:
            features = streams["environment"]
        return self._result(source.path, {"feature": features}, timeline, request, labels)

    def extract(
        self, path: Path, progress: Progress | None = None, frames_per_second: float | None = None
    ) -> tuple[Arrays, FeatureHeader]:
        with open_video(path, frames_per_second) as video:
            streams, timeline = self._snippets(video, _STORED_STREAMS, progress)
        header = FeatureHeader(
            extractor=self.extractor,
            duration_seconds=timeline.duration_seconds,
            damage=video.damage,
            frames_per_second=video.frames_per_second,
        )
        return streams, header
