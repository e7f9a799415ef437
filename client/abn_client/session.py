"""A loaded model, embedded or remote, for as long as it is needed."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

from abn_client.model_source import ModelSource
from abn_client.pipeline.whole_video import Pipeline
from abn_client.runners.base import ModelChangedError, RunnerError
from abn_core.support.console import log

T = TypeVar("T")

_RESTARTS = 2


def _close(pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.runner.close()


class Session:
    """Follows its servers to a new model. Work that is under way stays on the one that it began with."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self._lock, self._holders = source, threading.Lock(), Counter[Pipeline]()
        self._pipelines = [Pipeline(source.open_runner())]
        self._closer = weakref.finalize(self, _close, self._pipelines)  # its threads would keep it all alive

    @property
    def pipeline(self) -> Pipeline:
        return self._pipelines[-1]

    @contextmanager
    def held(self) -> Iterator[Pipeline]:
        """A model that has been replaced closes when the last that holds it lets go."""
        with self._lock:
            self._holders[pipeline := self.pipeline] += 1
        try:
            yield pipeline
        finally:
            with self._lock:
                self._holders -= Counter([pipeline])
                unused = [each for each in self._pipelines[:-1] if each not in self._holders]
                self._pipelines[:] = [each for each in self._pipelines if each not in unused]
            _close(unused)

    def replace(self, pipeline: Pipeline) -> None:
        """With the model that is served now, unless another thread has done so."""
        with self._lock:
            if self.pipeline is pipeline:
                self._pipelines.append(Pipeline(self.source.open_runner()))
                log.info(
                    "Model %s takes over from %s.", *(each.manifest.fingerprint for each in (self.pipeline, pipeline))
                )

    def newest(self) -> Pipeline:
        with self.held() as pipeline, suppress(RunnerError):  # the work itself will report a server that is gone
            if pipeline.runner.is_superseded():
                self.replace(pipeline)
        return self.pipeline

    def on_one_model(self, work: Callable[[Pipeline], T]) -> T:
        """If its model vanishes meanwhile, the work starts over on the new one: answers are never mixed."""
        self.newest()
        for _ in range(_RESTARTS):
            with self.held() as pipeline:
                try:
                    return work(pipeline)
                except ModelChangedError:
                    log.warning("The model changed, so this video starts again on the new one.")
                    self.replace(pipeline)
        with self.held() as pipeline:
            return work(pipeline)

    def close(self) -> None:
        """Releases its threads, engines and connections. A model that is no longer referred to does so itself."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
