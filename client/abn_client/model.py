"""The Python API: a loaded model, embedded or remote."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from abn_client.model_source import ModelSource
from abn_client.pipeline.side_by_side import side_by_side
from abn_client.pipeline.whole_video import Pipeline, Progress, Request
from abn_client.result import DamagedVideoError, Result
from abn_client.runners.base import ModelChangedError
from abn_client.runners.endpoint import ConnectionOptions
from abn_client.video.inputs import find_inputs
from abn_core.formats.words import given_labels
from abn_core.proposals.events import Strictness
from abn_core.support.console import log

PathLike = str | os.PathLike[str]
T = TypeVar("T")


def _close(pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.runner.close()


class Model:
    """Loads once and serves any number of videos, from any number of threads.

    Args:
        repository: A folder from `abn-export`, or a checkpoint from `abn-train`. Default: the starter model.
        url: A Triton server, or several, to use instead.
        profile: `fast`, `default` or `accurate`. A repository's was fixed when it was exported.
        runner: The engine in this process: `auto`, `tensorrt`, `openvino`, `onnx` or `torch`.
        connection: Timeouts, certificates and credentials, for `url`.
    """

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
                    self._pipelines.append(Pipeline(self._source.open_runner()))
            return work(self.pipeline)

    def infer(
        self,
        video: PathLike,
        *,
        top_k: int | None = None,
        min_score: float | None = None,
        recall: float | None = None,
        false_alarms_per_hour: float | None = None,
        labels: Sequence[str] | PathLike | None = None,
        query: str | None = None,
        max_window_seconds: float | None = None,
        frames_per_second: float | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Finds the actions in one video.

        Args:
            video: A file.
            top_k: How many proposals to return. Default: every event, and the best others up to 100.
            min_score: The score that an event must reach. Default: the model's threshold for its class.
            recall: Instead, the thresholds that found this share of each class in the held-out videos.
            false_alarms_per_hour: Instead, the threshold that gave no more than this there.
            labels: Names to choose from: a list, a comma-separated string or a file.
            query: A phrase to rank the segments for, instead of labels.
            max_window_seconds: No proposal is longer.
            frames_per_second: The rate of a bare stream, such as MJPEG, which has no timestamps.
            progress: Called with the seconds done, and the length that the file states or None.

        Raises:
            DamagedVideoError: The video could be read only in part. The error carries the result for that part.
            AbnError: Any other expected failure.
        """
        names = None if labels is None else given_labels(labels)
        strictness = Strictness(min_score, recall, false_alarms_per_hour)
        request = Request(top_k, names, query, max_window_seconds, strictness, frames_per_second=frames_per_second)
        result = self.on_one_model(lambda pipeline: pipeline.infer(Path(video), request, progress))
        if result.damage:
            raise DamagedVideoError(result)
        return result

    def infer_many(self, videos: PathLike | Iterable[PathLike], **options: Any) -> Iterator[Result]:
        """Yields each video's result in turn, and works on several at once, which is quicker than a loop.

        Args:
            videos: Files, or folders of them.
            **options: Those of `infer`. Its errors end the iteration.
        """
        paths = [videos] if isinstance(videos, str | os.PathLike) else videos
        items = find_inputs([Path(each) for each in paths])
        if options.get("labels") is not None:
            options["labels"] = given_labels(options["labels"])
        return (result for _, result in side_by_side(lambda item: self.infer(item.path, **options), items))

    def close(self) -> None:
        """Releases its threads, engines and connections. A model that is no longer referred to does so itself."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
