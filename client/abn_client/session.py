"""A loaded model, embedded or remote, for as long as it is needed."""

import threading
import weakref
from collections.abc import Callable
from typing import Self, TypeVar

from abn_client.model_source import ModelSource
from abn_client.pipeline.whole_video import Pipeline
from abn_client.runners.base import ModelChangedError
from abn_core.support.console import log

T = TypeVar("T")


def _close(pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.runner.close()


class Session:
    def __init__(self, source: ModelSource) -> None:
        self.source, self._lock = source, threading.Lock()
        self._pipelines = [Pipeline(source.open_runner())]
        self._closer = weakref.finalize(self, _close, self._pipelines)  # its threads would keep it all alive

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
                    self._pipelines.append(Pipeline(self.source.open_runner()))
            return work(self.pipeline)

    def close(self) -> None:
        """Releases its threads, engines and connections. A model that is no longer referred to does so itself."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
