"""A video's way to proposals or features, written once for every runner."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from abn_client.findings import Agents, Findings
from abn_client.pipeline.labelling import Labeller, Labels, SteeringWords
from abn_client.pipeline.library import read_for_words
from abn_client.pipeline.snippet_stream import stream_snippets
from abn_client.runners.base import Runner
from abn_client.video.reader import VideoReader, open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import ExtractorConfig, NetworkConfig
from abn_core.errors import AbnError, UsageError
from abn_core.formats.features import (
    PROPOSALS_KEY,
    FeatureHeader,
    FeatureSource,
    is_extracted,
    network_streams,
    stored_precision,
)
from abn_core.limits import MAX_TOP_K
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.events import EventRule, Strictness, listed_rows
from abn_core.proposals.search import propose
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import MIN_ACTION_STEPS, Timeline
from abn_core.stages import Arrays
from abn_core.words.steering import Footage, wide_search, word_streams

Progress = Callable[[float, float | None], None]  # seconds done, and the duration that the file states

_STORED_STREAMS = ("environment", "agents", "agent_scores", "agent_boxes", "embedding")
_LISTED_IN_A_SEARCH = 5  # for each file: ranking a hundred near misses would be most of the work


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

    def quota(self, rule: EventRule) -> Quota:
        return Quota(self.top_k) if self.top_k else Quota(self.at_least, rule.lowest_threshold)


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
        return network.changed(time_axis={"max_segment_seconds": max_window_seconds}) if max_window_seconds else network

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

    def available(self, outputs: Iterable[str]) -> list[str]:
        """Those that this model gives for a snippet."""
        return [name for name in outputs if name in self._snippet_outputs]

    def _snippets(
        self, video: VideoReader, wanted: Sequence[str], kept: Callable[[Arrays], Arrays], progress: Progress | None
    ) -> tuple[Arrays, Timeline]:
        sampler, rate = SnippetSampler(self.extractor), self.extractor.sampling.snippets_per_second
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        count, groups = 0, sampler.groups(video.frames(sampler.is_wanted))
        for chunk in stream_snippets(self.runner, groups, self.available(wanted)):
            for name, array in kept(stored_precision(chunk)).items():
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

    def _listed(
        self,
        path: Path,
        timeline: Timeline,
        found: Candidates,
        footage: Footage | None,
        request: Request,
        labels: Labels,
    ) -> Findings:
        rule = labels.event_rule(self.network(), request.strictness)
        quota = request.quota(rule)
        with self.runner.timings.measure("post-processing"):
            proposals = labels.proposals(found, footage, quota, request.max_window_seconds)
        result = Findings(
            path,
            timeline.duration_seconds,
            proposals,
            rule.threshold,
            self.manifest.fingerprint,
            class_thresholds=rule.class_thresholds,
            classes_may_overlap=rule.classes_may_overlap,
        )
        is_listed = listed_rows(result.event_marks(), quota.count)
        return replace(result, proposals=list(itertools.compress(proposals, is_listed)))

    def _result(self, path: Path, streams: Arrays, timeline: Timeline, request: Request, labels: Labels) -> Findings:
        network = self.network(request.max_window_seconds)
        self._check_length(path, timeline.duration_seconds, network)
        quota = request.quota(labels.event_rule(network, request.strictness))
        with self.runner.timings.measure("post-processing"):
            found, curves = propose(self.boundary, streams["feature"], timeline, *labels.asked_of_head(network, quota))
        footage, agents = Footage(streams, timeline, self.extractor) if labels.streams else None, None
        if "attention" in streams:
            rate, group = timeline.snippets_per_second, self.extractor.group_snippets
            agents = Agents(rate, streams["agent_boxes"], streams["attention"], group)
        return replace(self._listed(path, timeline, found, footage, request, labels), curves=curves, agents=agents)

    def _searched(self, path: Path, request: Request, labels: Labels) -> Findings:
        if not isinstance(labels, SteeringWords):
            raise UsageError(f"{path} holds features. Give a --query to search them, or use `abn-train predict`.")
        footage, found, header = read_for_words(path, labels.streams, self.extractor, request.max_window_seconds)
        request = replace(request, at_least=min(request.at_least, _LISTED_IN_A_SEARCH))
        result = self._listed(path, footage.timeline, found, footage, request, labels)
        return replace(result, damage=header.damage, frames_per_second=header.frames_per_second)

    def infer(self, path: Path, request: Request, progress: Progress | None = None) -> Findings:
        """`path` is a video or, given words, a file from `extract`."""
        network, labels = self.network(request.max_window_seconds), self.labeller.choose(request.labels, request.query)
        labels.event_rule(network, request.strictness)  # what cannot be had fails before the video is read
        if is_extracted(path):
            return self._searched(path, request, labels)
        wanted = ["feature", "agent_boxes", "attention", *labels.streams]
        with open_video(path, request.frames_per_second) as video:
            self._check_length(path, video.stated_seconds or 0, network)
            streams, timeline = self._snippets(video, wanted, word_streams, progress)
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
        is_searchable = "text" in self.manifest.stages
        wanted = [*_STORED_STREAMS, "feature"] if is_searchable else _STORED_STREAMS
        with open_video(path, frames_per_second) as video:
            streams, timeline = self._snippets(video, wanted, dict, progress)
        if is_searchable:  # so that a search runs no head
            found, _ = propose(self.boundary, streams.pop("feature"), timeline, *wide_search(self.network()))
            streams[PROPOSALS_KEY] = np.column_stack([found.segments, found.scores])
        header = FeatureHeader(
            extractor=self.extractor,
            duration_seconds=timeline.duration_seconds,
            damage=video.damage,
            frames_per_second=video.frames_per_second,
        )
        return streams, header
