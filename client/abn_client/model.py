"""The Python API: a loaded model, embedded or remote."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from abn_client.pipeline.whole_video import Pipeline, Progress, Request
from abn_client.result import DamagedVideoError, Result
from abn_client.runners.base import ModelChangedError, Runner
from abn_client.runners.endpoint import ConnectionOptions, Endpoint
from abn_core.errors import UsageError
from abn_core.formats.repository import Manifest, Repository
from abn_core.presets.profiles import PROFILES
from abn_core.support.console import log

PathLike = str | os.PathLike[str]
T = TypeVar("T")


@dataclass(frozen=True)
class ModelSource:
    """Which model to run, and where. Small and picklable, so that workers can open it for themselves."""

    repository: Path | None = None
    urls: tuple[str, ...] = ()
    profile: str = "default"
    runner: str = "auto"
    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    preset: str | None = None  # only that preset's extractor

    def __post_init__(self) -> None:
        if sum(map(bool, (self.repository, self.urls, self.preset))) > 1:
            raise UsageError("Give only one of --repository, --url and --preset.")
        if self.profile not in PROFILES:
            raise UsageError(f"Unknown profile {self.profile!r}. The profiles are {', '.join(PROFILES)}.")
        if self.profile != "default" and (self.repository or self.urls):
            raise UsageError("A repository's profile is fixed when it is exported. Use `abn-export --profile`.")
        if self.runner not in ("auto", "tensorrt", "onnx", "torch") or (self.urls and self.runner != "auto"):
            raise UsageError("--runner is auto, tensorrt, onnx or torch, and does not go with --url.")

    def open_repository(self) -> Repository:
        from abn_export.cache import cached_repository

        return Repository.open(self.repository) if self.repository else cached_repository(self.profile, self.preset)

    def manifest(self) -> Manifest:
        if not self.urls:
            return self.open_repository().manifest
        from abn_client.runners.triton import served_manifest

        return served_manifest([Endpoint.parse(url, self.connection) for url in self.urls], self.connection)

    def open_runner(self) -> Runner:
        if self.urls:
            from abn_client.runners.triton import TritonRunner

            return TritonRunner(self.urls, self.connection)
        from abn_client.runners.embedded import open_embedded

        return open_embedded(self.open_repository(), self.runner)


class Model:
    """Loads once and serves any number of videos, from any number of threads. With no arguments, the starter."""

    def __init__(
        self,
        repository: PathLike | ModelSource | None = None,
        *,
        url: str | Sequence[str] = (),
        profile: str = "default",
        runner: str = "auto",
        connection: ConnectionOptions | None = None,
    ) -> None:
        if not isinstance(repository, ModelSource):
            urls = (url,) if isinstance(url, str) else tuple(url)
            repository = ModelSource(
                Path(repository) if repository else None, urls, profile, runner, connection or ConnectionOptions()
            )
        self._source, self._lock = repository, threading.Lock()
        self._pipelines = [Pipeline(self._source.open_runner())]

    @property
    def pipeline(self) -> Pipeline:
        return self._pipelines[-1]

    def on_one_model(self, work: Callable[[Pipeline], T]) -> T:
        """If the model is replaced meanwhile, the work starts over on the new one: answers are never mixed."""
        pipeline = self.pipeline
        try:
            return work(pipeline)
        except ModelChangedError:
            log.warning("The model changed, so this video starts again on the new one.")
            with self._lock:
                if self.pipeline is pipeline:
                    self._pipelines.append(Pipeline(self._source.open_runner()))
            return work(self.pipeline)

    def infer(
        self,
        video: PathLike,
        *,
        top_k: int | None = 100,
        labels: Sequence[str] | None = None,
        query: str | None = None,
        max_window_seconds: float | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Raises `DamagedVideoError`, which carries the partial result, if the video cannot be read whole."""
        request = Request(top_k, labels, query, max_window_seconds)
        result = self.on_one_model(lambda pipeline: pipeline.infer(Path(video), request, progress))
        if result.damage:
            raise DamagedVideoError(result)
        return result

    def close(self) -> None:
        for pipeline in self._pipelines:
            pipeline.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
