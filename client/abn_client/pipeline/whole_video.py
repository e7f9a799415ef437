"""A video's way to proposals or features, written once for every runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from abn_client.pipeline.labelling import Labeller, Labels
from abn_client.pipeline.snippet_stream import stream_snippets
from abn_client.result import Agents, Result
from abn_client.runners.base import Runner
from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import ExtractorConfig, NetworkConfig
from abn_core.errors import AbnError, UsageError
from abn_core.formats.features import FeatureHeader, FeatureSource, network_streams, stored_precision
from abn_core.limits import MAX_TOP_K
from abn_core.proposals.search import propose
from abn_core.proposals.windows import Timeline
from abn_core.stages import Arrays

Progress = Callable[[float, float | None], None]  # seconds done, and the duration that the file states

_STORED_STREAMS = ("environment", "agents", "agent_scores", "agent_boxes", "embedding")
_QUERY_CANDIDATES = 500


@dataclass(frozen=True)
class Request:
    top_k: int | None = 100  # None asks for all that reach `min_score`, or the model's bar for confident
    labels: Sequence[str] | None = None
    query: str | None = None
    max_window_seconds: float | None = None
    min_score: float | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None and not 1 <= self.top_k <= MAX_TOP_K:
            raise UsageError(f"top-k must be from 1 to {MAX_TOP_K}, not {self.top_k}.")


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
        return network.changed(time_axis={"max_window_seconds": max_window_seconds}) if max_window_seconds else network

    def boundary(self, inputs: Arrays) -> Arrays:
        stage = self.manifest.stages["boundary"]
        inputs = {tensor.name: inputs[tensor.name] for tensor in stage.inputs}
        with self.runner.timings.measure("post-processing", is_excluded=True):
            return self.runner.run("proposals", inputs, [tensor.name for tensor in stage.outputs])

    def _snippets(
        self, path: Path, wanted: Sequence[str], progress: Progress | None
    ) -> tuple[Arrays, Timeline, str | None]:
        sampler, rate = SnippetSampler(self.extractor), self.extractor.sampling.snippets_per_second
        parts: dict[str, list[np.ndarray]] = {name: [] for name in wanted if name in self._snippet_outputs}
        count = 0
        with open_video(path) as video:
            for chunk in stream_snippets(self.runner, sampler.groups(video.frames(sampler.is_wanted)), list(parts)):
                for name, array in stored_precision(chunk).items():
                    parts[name].append(array)
                count += len(array)
                if progress:
                    progress(count / rate, video.stated_seconds)
        streams = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
        if not all(np.isfinite(array).all() for array in streams.values()):
            raise AbnError(f"The model gave NaN or infinite features for {path}. Export it in fp32.")
        return streams, Timeline(count, rate, video.duration_seconds), video.damage

    def _result(
        self, path: Path, streams: Arrays, timeline: Timeline, request: Request, labels: Labels, damage: str | None
    ) -> Result:
        network = self.network(request.max_window_seconds)
        count, min_score = request.top_k or MAX_TOP_K, 0.0
        if labels.is_query:
            count = max(request.top_k or 0, _QUERY_CANDIDATES)
        elif request.top_k is None:
            min_score = network.decoding.confident_score if request.min_score is None else request.min_score
        with self.runner.timings.measure("post-processing"):
            found, curves = propose(self.boundary, streams["feature"], timeline, network, count, min_score)
            proposals = labels.proposals(found, streams.get("embedding"), timeline)[: request.top_k]
        # A query's scores are relative, so its bar is too.
        confident = proposals[0].score / 2 if labels.is_query and proposals else network.decoding.confident_score
        agents = (
            Agents(timeline.snippets_per_second, streams["agent_boxes"], streams["attention"])
            if "attention" in streams
            else None
        )
        return Result(
            path, timeline.duration_seconds, proposals, confident, self.manifest.fingerprint, damage, curves, agents
        )

    def infer(self, path: Path, request: Request, progress: Progress | None = None) -> Result:
        self.network(request.max_window_seconds)
        labels = self.labeller.choose(request.labels, request.query)
        wanted = ["feature", "agent_boxes", "attention"] + ["embedding"] * (labels.embeddings is not None)
        streams, timeline, damage = self._snippets(path, wanted, progress)
        return self._result(path, streams, timeline, request, labels, damage)

    def infer_features(
        self, source: FeatureSource, request: Request, duration_seconds: float | None, snippets_per_second: float | None
    ) -> Result:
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
        return self._result(source.path, {"feature": features}, timeline, request, labels, None)

    def extract(self, path: Path, progress: Progress | None = None) -> tuple[Arrays, FeatureHeader]:
        streams, timeline, damage = self._snippets(path, _STORED_STREAMS, progress)
        return streams, FeatureHeader(
            extractor=self.extractor, duration_seconds=timeline.duration_seconds, damage=damage
        )
